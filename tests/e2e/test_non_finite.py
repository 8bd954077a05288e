"""A request that meets NaN gets an error through real workers, which go on serving."""

import pytest

from tests.support.models.checkpoints import greedy, ids_of
from tests.support.models.damage import BAD_TOKEN, with_bad_token
from tests.support.processes.deployment import ForkedDeployment

PROMPT = list(range(3, 200))


@pytest.fixture(scope="module")
def service(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("poisoned")
    with ForkedDeployment(
        folder, with_bad_token(tiny_model, folder / "model"), transfer_backend="local"
    ) as service:
        service.add_worker("prefill")
        service.add_worker("decode")
        yield service.wait_ready()


@pytest.mark.parametrize(
    "bad",
    [[*PROMPT, BAD_TOKEN, 3], [*PROMPT, BAD_TOKEN]],
    ids=["on the prefill worker", "on the decode worker"],
)
def test_it_gets_an_error_and_a_prompt_that_shares_its_prefix_does_not(service, tiny_model, bad):
    reply = service.post(bad, 4)
    assert (reply.status_code, reply.json()["error"]["code"]) == (500, "non_finite_logits")
    assert ids_of(service.complete(PROMPT, 4)) == greedy(tiny_model, PROMPT, 4)
    assert [row["ready"] for row in service.settled()] == [True, True]
