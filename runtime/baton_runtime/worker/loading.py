"""The loading of one rank: its device, process groups, model runner and staging slots."""

import argparse
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import get_args

import torch

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.kv_transfer.commands import Command
from baton_runtime.kv_transfer.peers import REVERSE_SLOTS, SLOTS
from baton_runtime.kv_transfer.staging import StagingSlots, choose_slot_bytes
from baton_runtime.kv_transfer.store.channel import AgentSettings
from baton_runtime.kv_transfer.store.client import StoreClient
from baton_runtime.kv_transfer.tiers.budget import HostBudget
from baton_runtime.kv_transfer.tiers.commands import HostPlan, TierCommand, store_namespace
from baton_runtime.kv_transfer.tiers.rank_tiers import DEVICE_BYTES, RankTiers, plan_host_cache
from baton_runtime.kv_transfer.tiers.store_writer import store_buffer_bytes
from baton_runtime.kv_transfer.transports.interface import Transport
from baton_runtime.kv_transfer.transports.local import LocalTransport
from baton_runtime.kv_transfer.transports.mooncake.engines import import_engine
from baton_runtime.kv_transfer.transports.mooncake.transport import MooncakeTransport
from baton_runtime.load import ExpertBalance
from baton_runtime.loader.quantization import resolve_quantization
from baton_runtime.loader.tensor_names import check_names
from baton_runtime.lora.peft import LoRAAdapter
from baton_runtime.model_runner.build import build_runner, choose_dtype
from baton_runtime.model_runner.determinism import gpu_generation, why_nondeterministic
from baton_runtime.model_runner.devices import choose_device
from baton_runtime.model_runner.memory import explaining_out_of_memory
from baton_runtime.model_runner.runner import ModelRunner
from baton_runtime.models.parallel_sizes import check_layout
from baton_runtime.models.registry import read_config
from baton_runtime.options import ConfigurationError, EngineOptions, read_lora_flags
from baton_runtime.parallel.groups import ParallelGroups
from baton_runtime.protocol.fingerprint import fingerprint_of
from baton_runtime.protocol.worker_info import RankInfo, TokenizerFiles
from baton_runtime.scheduler.output import ModelRunnerOutput
from baton_runtime.spec_decode.draft_checkpoint import check_speculation
from baton_runtime.worker.adapter_reading import RankAdapters
from baton_runtime.worker.eplb_stats import ReadEplbStats
from baton_runtime.worker.executor import ExecuteStep
from baton_runtime.worker.numerics import numerics_of
from baton_runtime.worker.pod import RankPlacement
from baton_runtime.worker.rpc import Rpc
from baton_runtime.worker.step_threads import StepThreads

log = logging.getLogger(__name__)

STORE_WAIT_SECONDS = 3.0


@dataclass(frozen=True)
class LoadedRank:
    runner: ModelRunner
    launch: Callable[[ExecuteStep, Callable[[ModelRunnerOutput], None]], None]
    staging: StagingSlots
    rank: RankInfo
    tokenizer: TokenizerFiles
    fingerprint: str
    fixed_adapters: dict[str, str]  # the sources of its flags, by name
    model_commit: str
    quantized: bool
    model_impl: str
    numerics: str
    nondeterminism: str
    host_cache: HostPlan | None
    has_store: bool


def load(
    flags: argparse.Namespace,
    secret: str,
    options: EngineOptions,
    checkpoint: Checkpoint,
    tokenizer_files: Future[TokenizerFiles],
    placement: RankPlacement,
    store: tuple[str, int] | None,
    rpc: Rpc,
    threads: StepThreads,
) -> LoadedRank:
    """One rank's part. Whatever can be refused quickly comes before the weights."""
    device, share = _take_device(placement, flags.device_share)
    if device.type == "cuda":  # or waiting for a step would take half a GiB of GPU 0, for a context there
        threads.prepare_waiter(partial(torch.cuda.set_device, device))
    wait([tokenizer_files])  # the fallback imports transformers, which two threads cannot do at once
    config = read_config(checkpoint.config, options.context_length, options.model_impl)
    config = resolve_quantization(config, options, device)
    check_layout(config, placement.topology)
    dtype = choose_dtype(options.dtype, config, device.type == "cuda")
    nondeterminism = why_nondeterministic(config, options, placement.topology, dtype, gpu_generation(device))
    check_names(config, checkpoint.announced_tensors())
    tokenizer = tokenizer_files.result()
    if draft := check_speculation(config, options, device):
        draft.check_tokenizer(checkpoint)
    sources = read_lora_flags(flags.lora)
    adapters = [LoRAAdapter(*given) for given in sources.items()]
    transport = _transport(flags, secret, options, device)
    groups = ParallelGroups()
    if store:
        from baton_runtime.parallel.init_groups import join  # one rank needs nothing of torch.distributed

        groups = join(placement.topology, device, *store, options.watchdog_timeout)
    weights = checkpoint.weight_files()
    slot_bytes = choose_slot_bytes(transport, device, share)
    runner = build_runner(
        config,
        weights,
        options,
        device,
        share,
        flags.role == "decode",
        groups,
        reserved=(SLOTS + REVERSE_SLOTS) * slot_bytes
        + (0 if options.host_cache_bytes == 0 else DEVICE_BYTES),
        adapters=adapters,
        tokenizer=tokenizer,
    )
    # The drafter's, and those of every pipeline stage: a stage may lack a kind of layer.
    layout = runner.model.cache_layout
    regions = runner.pool.regions + layout.regions(range(len(layout.layers)))
    fallback = [f"transformers {config.fallback.version}"] if config.fallback else []
    fingerprint = fingerprint_of(
        checkpoint.config, runner.weight_hash, tokenizer, regions, config.quantization, *fallback
    )
    with explaining_out_of_memory(device):
        tiers = _rank_tiers(flags, secret, options, placement, runner, fingerprint)
        staging = StagingSlots(runner.pool, transport, flags.role == "prefill", slot_bytes)
        if device.type == "cuda":
            runner.warm_up()  # again, now that all memory is taken: better to fail here than on a request
    for kind in get_args(Command):
        rpc.serve(kind, staging.serve)
    if tiers:
        for kind in get_args(TierCommand):
            rpc.serve(kind, tiers.serve)
    rpc.serve(
        ReadEplbStats, lambda _, reply: reply(runner.balancer.balance if runner.balancer else ExpertBalance())
    )
    RankAdapters(runner.adapter_store, rpc, threads.put)

    def launch(call: ExecuteStep, done: Callable[[ModelRunnerOutput], None]) -> None:
        threads.submit(partial(runner.execute_model, call.step, call.dp_metadata), done)

    if tiers and tiers.store:  # so that even its first request starts warm
        tiers.store.has_tried.wait(STORE_WAIT_SECONDS)
    rank = staging.describe(placement.topology.dp_rank)
    quantized = bool(config.quantization) or options.moe_dispatch_dtype == "fp8"
    model_impl = "transformers" if config.fallback else "baton"
    return LoadedRank(
        runner,
        launch,
        staging,
        rank,
        tokenizer,
        fingerprint,
        sources,
        checkpoint.commit,
        quantized,
        model_impl,
        numerics_of(checkpoint.config, config, tokenizer, runner),
        nondeterminism,
        tiers.plan if tiers else None,
        bool(tiers and tiers.store),
    )


def _rank_tiers(
    flags: argparse.Namespace,
    secret: str,
    options: EngineOptions,
    placement: RankPlacement,
    runner: ModelRunner,
    fingerprint: str,
) -> RankTiers | None:
    """It takes no host memory yet."""
    if options.host_cache_bytes == 0:
        return None
    pool, budget = runner.pool, HostBudget(options.host_cache_bytes, placement.local_ranks, flags.host_share)
    taken = 0 if pool.device.type == "cuda" else runner.model.weight_bytes + pool.bytes
    if not (plan := plan_host_cache(pool, budget, taken, runner.ctx.groups.replica.all_min)):
        return None
    client = None
    if flags.kv_store:
        namespace = store_namespace(fingerprint, runner.weight_hash, pool.page_size, [pool.regions])
        client = StoreClient(AgentSettings(flags.kv_store, secret, namespace, store_buffer_bytes(plan)))
    return RankTiers(pool, plan, budget, client)


def _take_device(placement: RankPlacement, share: float | None) -> tuple[torch.device, float]:
    """Also gives the rank's share of the device's memory, and leaves the pod's other ranks their cores."""
    several = placement.local_ranks > 1
    name, sharers = placement.device(
        torch.cuda.device_count() if several and torch.cuda.is_available() else 0
    )
    device = choose_device(name)
    if several and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // placement.local_ranks))
    return device, share or 1 / sharers


def _transport(
    flags: argparse.Namespace, secret: str, options: EngineOptions, device: torch.device
) -> Transport:
    if options.transfer_backend == "local":
        if options.transfer_protocol == "rdma":
            raise ConfigurationError("--transfer-protocol rdma needs --transfer-backend mooncake")
        return LocalTransport(device)
    if options.transfer_backend == "auto" and options.transfer_protocol != "rdma":
        try:
            import_engine()
        except ConfigurationError as error:
            log.warning("KV can move only between processes on this host: %s", error)
            return LocalTransport(device)
    host, protocol = flags.advertise_host or flags.host, options.transfer_protocol
    return MooncakeTransport(host, flags.host, secret, device, protocol, options.disaggregation_ib_device)
