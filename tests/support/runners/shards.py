"""The functions that tests of sharded models run inside each rank."""

import os
import threading
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist

from baton_runtime.layers.weight_shards import weight_shards
from baton_runtime.loader.weights import WeightLoader
from baton_runtime.model_runner import build
from baton_runtime.options import ConfigurationError
from baton_runtime.parallel.collectives import DistributedGroup
from baton_runtime.parallel.groups import ParallelGroups, RankGroup
from baton_runtime.sampling.grammar import Grammars
from baton_runtime.scheduler.dp_metadata import DPMetadata
from baton_runtime.scheduler.output import ScheduledBatch
from tests.support.runners.in_process import load_runner


def load(groups, model, device="cpu", **options):
    return load_runner(model, device, groups=groups, **options)


def refusal(groups, models):
    try:
        load(groups, models[groups.topology.rank])
    except ConfigurationError as error:
        return str(error)


def pages_with_unequal_memory(groups, model):
    return load(groups, model, page_size=1, max_total_tokens=64 - groups.topology.rank).limits.pages


def collectives_after_each_wait(groups, model):
    """Which group is the first to meet after the download, and after the weights were copied."""
    events = ["download"]

    def noting(name, function):
        return lambda *given: (function(*given), events.append(name))[0]

    with ExitStack() as patches:
        for owner, method, name in [
            (groups.replica, "all_min", "replica"),
            *((groups.tp, method, "stage") for method in ("all_min", "all_gather", "all_to_all")),
            (build, "choose_dispatcher", "stage"),  # DeepEP's would connect
            (WeightLoader, "fill", "copy"),
        ]:
            patches.enter_context(patch.object(owner, method, noting(name, getattr(owner, method))))
        load(groups, model, max_total_tokens=64)
    return [events[events.index(wait) + 1] for wait in ("download", "copy")]


def warm_up(runner):
    runner.warm_up()


def graph_steps(runner):
    return runner.graph_steps


def matrix_sizes(runner):
    return {
        piece.name: piece.target.numel() for piece in weight_shards(runner.model) if piece.target.dim() > 1
    }


def first_pages(runner, count):
    """By region: [layers, count, page_size, heads, width]."""
    return {
        region: torch.stack(runner.pool.layers[region.group, region.name])[:, :count]
        for region in runner.pool.regions
    }


def delay_masks(runner):
    """The masks after a request's first token are ready only three steps later."""
    step_together, execute_model, launched = (
        Grammars._step_together,
        runner.execute_model,
        threading.Condition(),
    )

    def late(*given):
        with launched:
            for _ in range(3):
                launched.wait(60)
        step_together(*given)

    def announced(*given):
        with launched:
            launched.notify_all()
        return execute_model(*given)

    if grammars := runner.sampler.processors._grammars:
        grammars._step_together, runner.execute_model = partial(late, grammars), announced


def record_writes(runner):
    """From now on, `writes` has the positions that the model stores outside the scratch page."""
    runner.writes = [[] for _ in runner.limits.cache_kinds]

    def record(_, given):
        for written, slots in zip(runner.writes, given[1].slots, strict=True):
            written += given[1].positions[slots < runner.pool.scratch_slot].tolist()

    runner.model.register_forward_pre_hook(record)


def writes(runner):
    """By cache group."""
    return runner.writes


@torch.inference_mode()
def fill_pool_with_nan(runner):
    for layers in runner.pool.layers.values():
        for layer in layers:
            layer.fill_(torch.nan)


class Mirrored(DistributedGroup):
    """Poses as the first of two ranks that hold the same values, and makes real collectives alone."""

    def __init__(self, handle):
        super().__init__(handle)
        self._alone, self.size = DistributedGroup(handle), 2

    def all_gather(self, x):
        return torch.cat([self._alone.all_gather(x)] * 2)

    def reduce_scatter(self, x):
        return self._alone.reduce_scatter(x[: len(x) // 2])


def logits_with_and_without_graphs(_, model, topology, device, backend, options):
    """Of a rank of two, in a group of one. Also returns how many of the steps were graphs."""
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    tp = Mirrored(dist.new_group([0], backend=backend))
    attn_tp, dp = (tp, RankGroup()) if topology.dp_size == 1 else (RankGroup(), tp)
    groups = ParallelGroups(topology, attn_tp, dp, tp)
    pages = [(row, 0, 0, [row]) for row in range(3)]
    steps = [ScheduledBatch([0, 1, 2], [3] * 3, [3] * 3, list(range(9)), new_pages=pages)]
    steps += [ScheduledBatch([0, 1, 2], [end] * 3, [1] * 3, [end, 50, 60], 3) for end in (4, 5, 6)]

    def run(**given):
        runner, logits = load(groups, model, device, **options, **given), []
        runner.model.lm_head.register_forward_hook(lambda *call: logits.append(call[2][:3].float().cpu()))
        for step in steps:
            runner.execute_model(step, DPMetadata.of([step] * topology.dp_size))()
        return torch.cat(logits), runner.graph_steps

    (replayed, graph_steps), (eager, _) = run(), run(recorder=None)
    return replayed, eager, graph_steps


def weight_and_token_bytes(runner):
    return runner.model.weight_bytes, runner.pool.token_bytes
