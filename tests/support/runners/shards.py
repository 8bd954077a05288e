"""What tests of divided models run inside the ranks."""

import os
import threading
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.layers.weight_shards import weight_shards
from baton_runtime.loader.weights import WeightLoader
from baton_runtime.model_runner import build
from baton_runtime.model_runner.build import build_runner
from baton_runtime.model_runner.cuda_graphs import CaptureSizes
from baton_runtime.models.registry import read_config
from baton_runtime.options import ConfigurationError, EngineOptions
from baton_runtime.parallel.collectives import DistributedGroup
from baton_runtime.parallel.groups import ParallelGroups, RankGroup
from baton_runtime.protocol.messages import TokenizerFiles
from baton_runtime.sampling.grammar import Grammars
from baton_runtime.scheduler.dp_metadata import DPMetadata
from baton_runtime.scheduler.output import ScheduledBatch


def load(groups, model, device="cpu", **options):
    checkpoint = Checkpoint(str(model), None)
    config, weights = read_config(checkpoint.config, None), checkpoint.weight_files()
    return build_runner(config, weights, EngineOptions(**options), torch.device(device), 1, True, groups)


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
            (groups.replica, "least", "replica"),
            *((groups.tp, method, "stage") for method in ("least", "gather", "exchange")),
            (build, "choose_dispatcher", "stage"),  # DeepEP's would connect
            (WeightLoader, "fill", "copy"),
        ]:
            patches.enter_context(patch.object(owner, method, noting(name, getattr(owner, method))))
        load(groups, model, max_total_tokens=64)
    return [events[events.index(wait) + 1] for wait in ("download", "copy")]


def warm_up(engine):
    engine.warm_up()


def graph_steps(engine):
    return engine.graph_steps


def matrix_sizes(engine):
    return {
        piece.name: piece.target.numel() for piece in weight_shards(engine.model) if piece.target.dim() > 1
    }


def first_pages(engine, count):
    """By region: [layers, count, page_size, heads, width]."""
    return {
        region: torch.stack(engine.pool.layers[region.group, region.name])[:, :count]
        for region in engine.pool.regions
    }


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return TokenizerFiles(tokenizer.to_str(), "{}", "{}", None, (256,))


def follow_grammars(engine):
    engine.logits_processors.grammars = Grammars(byte_tokenizer(), engine.limits)


def follow_grammars_late(engine):
    """The mask after a request's first token is ready only three steps later."""
    follow_grammars(engine)
    grammars, launch, launched = engine.logits_processors.grammars, engine.launch, threading.Condition()
    together = grammars._step_together

    def late(*given):
        with launched:
            for _ in range(3):
                launched.wait(60)
        together(*given)

    def announced(*given):
        with launched:
            launched.notify_all()
        return launch(*given)

    grammars._step_together, engine.launch = late, announced


def imitate_graphs(engine):
    """Steps are padded and chosen as for CUDA graphs, and a replay runs what would have been captured."""
    prepare, engine.replayed = engine._prepare, []
    engine._capture_sizes = CaptureSizes(
        engine.limits, 1, engine.attention, True, engine._groups.topology.dp_size == 1
    )

    def prepare_and_run(step, size):
        planned = prepare(step, size)
        if size:
            outputs = [None]
            engine._graphs[size] = SimpleNamespace(replay=lambda: replay(planned, size, outputs)), outputs
        return planned

    def replay(planned, size, outputs):
        outputs[:] = engine._run(*planned, size)
        engine.replayed.append(size)

    engine._prepare = prepare_and_run


def replayed(engine):
    return engine.replayed


class Mirrored(DistributedGroup):
    """Poses as the first of two ranks that hold the same values, and makes real collectives alone."""

    def __init__(self, handle):
        super().__init__(handle)
        self._alone, self.size = DistributedGroup(handle), 2

    def gather(self, x):
        return torch.cat([self._alone.gather(x)] * 2)

    def sum_scatter(self, x):
        return self._alone.sum_scatter(x[: len(x) // 2])


def logits_with_and_without_graphs(_, model, topology, device, backend, options):
    """Of a rank of two, in a group of one. Also returns how many of the steps were graphs."""
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    stage = Mirrored(dist.new_group([0], backend=backend))
    dp_rank, across = (stage, RankGroup()) if topology.dp_size == 1 else (RankGroup(), stage)
    engine = load(ParallelGroups(topology, dp_rank, across, stage), model, device, **options)
    pages = [(row, 0, 0, [row]) for row in range(3)]
    steps = [ScheduledBatch([0, 1, 2], [3] * 3, [3] * 3, list(range(9)), new_pages=pages)]
    steps += [ScheduledBatch([0, 1, 2], [end] * 3, [1] * 3, [end, 50, 60], 3) for end in (4, 5, 6)]
    runs = []
    with engine.model.lm_head.register_forward_hook(lambda *call: runs[-1].append(call[2][:3].float().cpu())):
        for _ in range(2):
            runs.append([])
            for step in steps:
                engine.launch(step, DPMetadata.of([step] * topology.dp_size))()
            engine._capture_sizes = None
    return *map(torch.cat, runs), engine.graph_steps
