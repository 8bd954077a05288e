"""A node has one GPU, and both roles want it. The GPU is only a number, and the workers run on the CPU."""

from collections.abc import Iterator

import pytest

from tests.cluster.clients import MODEL_NAME, Clients
from tests.cluster.driver import GPU, Cluster, condition, eventually, inference_service
from tests.cluster.model import TinyModels

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]

NAME = "cramped"
SLOW = 200


@pytest.fixture
def cramped(cluster: Cluster, model_claim: str) -> Iterator[Cluster]:
    if not cluster.node_dir:
        pytest.skip("it changes the node, so it needs the throwaway cluster")
    cluster.set_node_gpus(1)
    yield cluster
    cluster.describe()
    cluster.kubectl("delete", f"baton/{NAME}", "--cascade=foreground")
    cluster.set_node_gpus(None)


def test_decode_gets_the_only_gpu_and_gets_it_back(cramped: Cluster, tiny_models: TinyModels) -> None:
    def decode_is_placed_and_prefill_pends(but: str = "") -> str:
        decodes, prefills = cramped.pods(NAME, "decode"), cramped.pods(NAME, "prefill")
        assert ["nodeName" in pod["spec"] for pod in decodes + prefills] == [True, False]
        assert len(decodes) == 1 and decodes[0]["metadata"]["name"] != but
        return decodes[0]["metadata"]["name"]

    def it_answers() -> None:
        status = cramped.await_reason(NAME, "Unschedulable", SLOW)
        assert (condition(status, "Ready")["status"], status["decode"]["summary"]) == ("True", "1/1")

    worker = {"name": "worker", "resources": {"limits": {GPU: 1}}}
    spec = {
        "model": "pvc://models/tiny/one",
        "servedModelName": MODEL_NAME,
        "engine": {"maxTotalTokens": 8192},
        "router": {"replicas": 1},
        "podTemplate": {"spec": {"containers": [worker]}},
    }
    cramped.apply(inference_service(NAME, **spec))
    first = eventually(decode_is_placed_and_prefill_pends)
    eventually(it_answers, SLOW)
    with cramped.reach(NAME) as url:
        assert Clients(url, tiny_models).ask() == "one"

    # The pending prefill pod is older than the decode pod's replacement.
    cramped.kubectl("delete", f"pod/{first}", "--force", "--grace-period=0")
    eventually(lambda: decode_is_placed_and_prefill_pends(but=first), SLOW)
