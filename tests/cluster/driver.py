"""kubectl and helm, against the cluster that the tests were given and no other."""

import contextlib
import json
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "charts/baton"
NAMESPACE = "baton-test"
OPERATOR_NAMESPACE = "baton-test-system"
RELEASE = "baton-test"
CRD = "crd/inferenceservices.serving.baton.dev"
SERVICE_LABEL = "serving.baton.dev/service"


class Refused(Exception):
    pass


@dataclass(frozen=True)
class Cluster:
    kubeconfig: str
    control_image: str
    runtime_image: str
    node_dir: Path | None  # set when the tests run on the cluster's only node

    def _run(self, program: str, *arguments: str, stdin: str | None = None) -> str:
        command = [program, f"--kubeconfig={self.kubeconfig}", *arguments]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True)
        if done.returncode:
            raise Refused(f"{program} {' '.join(arguments)}: {done.stderr}")
        return done.stdout

    def kubectl(self, *arguments: str, stdin: str | None = None, namespace: str = NAMESPACE) -> str:
        return self._run("kubectl", f"--namespace={namespace}", *arguments, stdin=stdin)

    def helm(self, *arguments: str) -> str:
        return self._run("helm", f"--namespace={OPERATOR_NAMESPACE}", *arguments)

    def install(self, chart: Path = CHART, **values: Any) -> None:
        """Installs the chart, or upgrades it to exactly these values."""
        images = {"control": self.control_image, "runtimeCpu": self.runtime_image} | values.pop("images", {})
        values = {"images": images, "defaults": {"gpus": 0}, "watchNamespaces": [NAMESPACE]} | values
        command = ["upgrade", "--install", RELEASE, str(chart), "--wait", "--timeout=2m"]
        self.helm(*command, *(f"--set-json={key}={json.dumps(value)}" for key, value in values.items()))

    def apply(self, document: dict, *flags: str) -> None:
        self.kubectl("apply", "--filename=-", *flags, stdin=json.dumps(document))

    def patch(self, target: str, patch: dict, *flags: str) -> None:
        self.kubectl("patch", target, "--type=merge", f"--patch={json.dumps(patch)}", *flags)

    def get(self, target: str) -> dict:
        """Empty if it does not exist."""
        return json.loads(self.kubectl("get", target, "--ignore-not-found", "--output=json") or "{}")

    def children(self, kinds: str, service: str, role: str | None = None) -> list[dict]:
        selector = f"{SERVICE_LABEL}={service}" + (f",serving.baton.dev/role={role}" if role else "")
        return json.loads(self.kubectl("get", kinds, f"--selector={selector}", "--output=json"))["items"]

    def await_reason(self, service: str, reason: str, timeout: float = 60) -> dict:
        """The status, once it describes the current spec with that reason."""

        def check() -> dict:
            body = self.get(f"baton/{service}")
            status = body.get("status", {})
            assert status.get("observedGeneration") == body["metadata"]["generation"]
            assert status["reason"] == reason, status
            return status

        return eventually(check, timeout)

    @contextlib.contextmanager
    def reach(self, service: str) -> Iterator[str]:
        """The Service's URL: its own on the node, and a forwarded port from anywhere else."""
        if self.node_dir:
            yield f"http://{service}.{NAMESPACE}.svc.cluster.local:8000"
            return
        command = ["kubectl", f"--kubeconfig={self.kubeconfig}", f"--namespace={NAMESPACE}", "port-forward"]
        with subprocess.Popen([*command, f"service/{service}", ":8000"], stdout=subprocess.PIPE) as forward:
            try:
                yield "http://" + re.search(r"127\.0\.0\.1:\d+", forward.stdout.readline().decode())[0]
            finally:
                forward.terminate()


def inference_service(name: str, **spec: Any) -> dict:
    return {
        "apiVersion": "serving.baton.dev/v1alpha1",
        "kind": "InferenceService",
        "metadata": {"name": name},
        "spec": spec,
    }


def condition(status: dict, kind: str) -> dict:
    return next(c for c in status["conditions"] if c["type"] == kind)


def eventually(check: Callable[[], Any], timeout: float = 60) -> Any:
    """What `check` returns, once its assertions hold."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return check()
        except AssertionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)
