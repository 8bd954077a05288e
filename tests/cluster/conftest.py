"""Fixtures: the cluster with the chart installed, and a volume with the models."""

import os
from collections.abc import Iterator

import pytest

from tests.cluster.driver import NAMESPACE, Cluster, installation
from tests.cluster.model import TinyModels, model_folder, write_tiny_models


@pytest.fixture(scope="session")
def installed() -> Iterator[Cluster]:
    if not os.environ.get("BATON_TEST_KUBECONFIG"):
        pytest.skip("needs a cluster: run `make test-cluster`")
    with installation() as cluster:
        yield cluster


@pytest.fixture
def cluster(installed: Cluster) -> Iterator[Cluster]:
    """For a test that makes its own resources."""
    yield installed
    installed.describe()
    installed.kubectl("delete", "baton", "--all")


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory: pytest.TempPathFactory) -> TinyModels:
    return write_tiny_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def model_claim(installed: Cluster, tiny_models: TinyModels) -> str:
    """A `pvc://` address of the real model; the tiny ones are in `tiny`. The profile allows no hostPath.

    The claim `adapters` has a copy of `tiny/adapters`.
    """
    claims = ("models", "adapters")
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    for name in claims:
        if installed.node_dir:  # that cluster has no StorageClass
            (folder := installed.node_dir / name).mkdir(parents=True)
            folder.chmod(0o777)
            volume = {
                "accessModes": ["ReadWriteOnce"],
                "capacity": {"storage": "1Gi"},
                "hostPath": {"path": str(folder)},
                "claimRef": {"namespace": NAMESPACE, "name": name},
            }
            installed.apply(_object("PersistentVolume", f"baton-test-{name}", volume))
        installed.apply(_object("PersistentVolumeClaim", name, claim))

    container = {
        "name": "loader",
        "image": installed.control_image,
        "command": ["sleep", "600"],
        "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in claims],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod = {
        "containers": [container],
        "volumes": [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims],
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
    installed.kubectl("cp", str(tiny_models.folder), "loader:/models/tiny")
    installed.kubectl("exec", "loader", "--", "chmod", "-R", "a+rX", "/models/tiny")
    installed.kubectl("exec", "loader", "--", "cp", "-r", "/models/tiny/adapters/.", "/adapters")
    installed.kubectl("delete", "pod/loader", "--wait=false")
    return "pvc://models/smol"


def _object(kind: str, name: str, spec: dict) -> dict:
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
