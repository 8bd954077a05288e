import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.cluster.driver import NAMESPACE, OPERATOR_NAMESPACE, RELEASE, Cluster, Refused
from tests.cluster.model import model_folder


@pytest.fixture(scope="session")
def installed() -> Iterator[Cluster]:
    """The cluster with the chart installed, both namespaces under the restricted Pod Security profile."""
    if not (kubeconfig := os.environ.get("BATON_TEST_KUBECONFIG")):
        pytest.skip("needs a cluster: run `make test-cluster`")
    node_dir = os.environ.get("BATON_TEST_NODE_DIR")
    cluster = Cluster(
        kubeconfig,
        os.environ.get("BATON_TEST_CONTROL_IMAGE", "localhost/baton-control:test"),
        os.environ.get("BATON_TEST_RUNTIME_IMAGE", "localhost/baton-runtime-cpu:test"),
        Path(node_dir) if node_dir else None,
    )
    with contextlib.ExitStack() as cleanup:
        for namespace in (OPERATOR_NAMESPACE, NAMESPACE):
            cluster.kubectl("create", "namespace", namespace)  # fails rather than adopt somebody's
            cleanup.callback(cluster.kubectl, "delete", "namespace", namespace, "--wait=false")
            cluster.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
        cleanup.callback(cluster.helm, "uninstall", RELEASE, "--ignore-not-found")
        cluster.install()
        yield cluster


@pytest.fixture
def cluster(installed: Cluster) -> Iterator[Cluster]:
    yield installed
    # pytest shows this only for a test that failed.
    with contextlib.suppress(Refused):
        print(installed.kubectl("get", "baton,deployments,pods", "--output=wide"))
        print(installed.kubectl("logs", "--selector=serving.baton.dev/service", "--prefix", "--tail=15"))
    with contextlib.suppress(Refused):
        operator = f"deployment/{RELEASE}-operator"
        print(installed.kubectl("logs", operator, "--tail=40", namespace=OPERATOR_NAMESPACE))
    installed.kubectl("delete", "baton", "--all")


@pytest.fixture(scope="session")
def model_claim(installed: Cluster) -> str:
    """A `pvc://` address of the model. The restricted profile allows no hostPath in a pod."""
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    if installed.node_dir:  # that cluster has no StorageClass
        installed.node_dir.mkdir()
        installed.node_dir.chmod(0o777)
        volume = {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Gi"},
            "hostPath": {"path": str(installed.node_dir)},
        }
        installed.apply(_object("PersistentVolume", "baton-test-models", volume))
    installed.apply(_object("PersistentVolumeClaim", "models", claim))

    container = {
        "name": "loader",
        "image": installed.control_image,
        "command": ["sleep", "600"],
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod = {
        "containers": [container],
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        "terminationGracePeriodSeconds": 1,
        "securityContext": {
            "runAsNonRoot": True,
            "fsGroup": 65532,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    installed.apply(_object("Pod", "loader", pod))
    installed.kubectl("wait", "--for=condition=Ready", "pod/loader", "--timeout=2m")
    installed.kubectl("exec", "loader", "--", "mkdir", "/models/smol")
    for file in model_folder().iterdir():
        if file.is_file():
            installed.kubectl("cp", str(file.resolve()), f"loader:/models/smol/{file.name}")
    installed.kubectl("delete", "pod/loader", "--wait=false")
    return "pvc://models/smol"


def _object(kind: str, name: str, spec: dict) -> dict:
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
