"""Handoffs between real replicas whose layouts and page sizes differ."""

from itertools import product

import psutil
import pytest

from tests.support.models.checkpoints import greedy, write_checkpoint
from tests.support.models.gpu_checkpoints import assert_greedy_up_to_rounding
from tests.support.models.moe import write_moe
from tests.support.processes.deployment import wait_until
from tests.support.processes.failpoints import EVERY, Failpoint
from tests.support.processes.layout_pairs import LayoutPairs

pytestmark = pytest.mark.slow

# Prefill's layouts, and decode's. The dense model has two KV heads, and three layers for two stages.
DENSE = ["tp4", "pp2"], ["tp2", "pp2"]
MLA = ["ep2", "dp2-ep2"], ["dp2-ep2", "tp2"]


def assert_greedy(model, prompt, tokens):
    assert tokens == greedy(model, prompt, len(tokens))


class TestDeepSeekOverLocal:
    @pytest.fixture(scope="class")
    @classmethod
    def pairs(cls, tmp_path_factory):
        model, folder = (
            write_moe(tmp_path_factory.mktemp("m"), "deepseek-v3"),
            tmp_path_factory.mktemp("p"),
        )
        with LayoutPairs(folder, model, *MLA, assert_greedy, transfer_backend="local") as pairs:
            yield pairs

    @pytest.mark.parametrize(("source", "destination"), list(product(*MLA)))
    def test_each_rank_reads_the_mla_cache_once_and_no_token_changes(self, pairs, source, destination):
        pairs.assert_pair_works(source, destination)


class TestDenseOverMooncake:
    @pytest.fixture(scope="class")
    @classmethod
    def pairs(cls, tmp_path_factory):
        model = write_checkpoint(tmp_path_factory.mktemp("m"), num_hidden_layers=3)
        with LayoutPairs(tmp_path_factory.mktemp("p"), model, *DENSE, assert_greedy) as pairs:
            yield pairs

    @pytest.mark.parametrize(("source", "destination"), list(product(*DENSE)))
    def test_each_rank_reads_its_own_heads_once_and_no_token_changes(self, pairs, source, destination):
        pairs.assert_pair_works(source, destination)

    @pytest.mark.parametrize("role", ["prefill", "decode"])
    def test_a_follower_that_dies_in_mid_handoff_loses_no_request(self, pairs, role):
        """Last, because each case leaves a replica dead."""
        pairs.wait_ready()
        wait_until(lambda: all(row["handoff"] == "works" for row in pairs.workers()), "no probe is due")
        followers = {
            leader: psutil.Process(leader.pid).children()[-1]
            for leader in pairs.prefills + pairs.decodes
            if leader.alive
        }
        failpoints = [
            Failpoint(pairs.failpoint_folder, followers[each].pid, "read", 2, EVERY) for each in pairs.decodes
        ]
        resumes, answer = pairs.metric("baton_resumes_total"), pairs.ask(count=8)
        wait_until(
            lambda: any(failpoint.hit for failpoint in failpoints),
            "a follower is about to read a third chunk",
        )
        replicas = pairs.prefills if role == "prefill" else pairs.decodes
        (victim,) = wait_until(
            lambda: [each for each in replicas if each.alive and pairs.row(each)["pages_in_use"]],
            "the router knows which replica has the request",
        )
        followers[victim].kill()
        assert victim.child.wait(30) == 1
        for failpoint in failpoints:
            failpoint.release()
        answer.assert_undisturbed()
        pairs.settled()
        assert pairs.metric("baton_resumes_total") > resumes


@pytest.mark.rdma
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kv_moves_over_rdma(device, tmp_path):
    model = write_checkpoint(tmp_path / "model", head_dim=128)
    check = assert_greedy if device == "cpu" else assert_greedy_up_to_rounding
    with LayoutPairs(
        tmp_path, model, ["tp2"], ["pp2"], check, device=device, transfer_protocol="rdma"
    ) as pairs:
        pairs.assert_pair_works("tp2", "pp2")
        assert [replica.log.count("over rdma") for replica in pairs.replicas.values()] == [2, 2]
