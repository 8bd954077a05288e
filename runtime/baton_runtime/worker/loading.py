"""From a model's name to an engine that is ready to step."""

import argparse
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import get_args

import torch

from baton_runtime.checkpoint import Checkpoint
from baton_runtime.engine.assembly import assemble, explaining_out_of_memory
from baton_runtime.engine.devices import choose_device
from baton_runtime.engine.engine import Engine
from baton_runtime.engine.grammars import Grammars
from baton_runtime.engine.speculation.setup import check_speculation
from baton_runtime.errands import Errands
from baton_runtime.fingerprint import fingerprint_of
from baton_runtime.load import ExpertBalance
from baton_runtime.models.catalog import read_config
from baton_runtime.models.layout import check_layout
from baton_runtime.models.peft import Adapter
from baton_runtime.models.quantization import settle_quantization
from baton_runtime.models.tensor_names import check_names
from baton_runtime.options import ConfigurationError, EngineOptions, read_lora_flags
from baton_runtime.parallel.groups import Groups
from baton_runtime.protocol import Rank, TokenizerFiles
from baton_runtime.scheduler.step import Result
from baton_runtime.transfer.local import LocalTransport
from baton_runtime.transfer.mooncake import MooncakeTransport
from baton_runtime.transfer.mooncake_engines import import_engine
from baton_runtime.transfer.orders import Order
from baton_runtime.transfer.ports import SLOTS
from baton_runtime.transfer.staging import StagingSlots, choose_slot_bytes
from baton_runtime.transfer.transport import Transport
from baton_runtime.worker.balance import ReadBalance
from baton_runtime.worker.pod import Place
from baton_runtime.worker.replica import Launch
from baton_runtime.worker.runner import Runner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    engine: Engine
    launch: Callable[[Launch, Callable[[Result], None]], None]
    staging: StagingSlots
    rank: Rank
    tokenizer: TokenizerFiles
    fingerprint: str


def load(
    flags: argparse.Namespace,
    secret: str,
    options: EngineOptions,
    checkpoint: Checkpoint,
    tokenizer_files: Future[TokenizerFiles],
    place: Place,
    store: tuple[str, int] | None,
    errands: Errands,
    runner: Runner,
) -> Loaded:
    """One rank's part. Whatever can be refused quickly comes before the weights."""
    device, share = _take_device(place, flags.device_share)
    if device.type == "cuda":  # or waiting for a step would take half a GiB of GPU 0, for a context there
        runner.prepare_waiter(partial(torch.cuda.set_device, device))
    config = read_config(checkpoint.config, options.context_length)
    config = settle_quantization(config, options, device)
    check_layout(config, place.topology)
    check_names(config, checkpoint.announced_tensors())
    tokenizer = tokenizer_files.result()
    if draft := check_speculation(config, options, device):
        draft.check_tokenizer(checkpoint)
    adapters = [Adapter(*given) for given in read_lora_flags(flags.lora).items()]
    transport = _transport(flags, secret, options, device)
    groups = Groups()
    if store:
        from baton_runtime.parallel.joining import join  # one rank needs nothing of torch.distributed

        groups = join(place.topology, device, *store, options.watchdog_timeout)
    weights = checkpoint.weight_files()
    slot_bytes = choose_slot_bytes(transport, device, share)
    reserved = SLOTS * slot_bytes
    engine = assemble(
        config, weights, options, device, share, flags.role == "decode", groups, reserved, adapters
    )
    if flags.role == "decode" and groups.reports:
        engine.shaping.grammars = Grammars(tokenizer, engine.limits)
    with explaining_out_of_memory(device):
        staging = StagingSlots(engine.pool, transport, flags.role == "prefill", slot_bytes)
        if device.type == "cuda":
            engine.rehearse()  # again, now that all memory is taken: better to fail here than on a request
    for kind in get_args(Order):
        errands.serve(kind, staging.serve)
    errands.serve(
        ReadBalance, lambda _, reply: reply(engine.balancer.balance if engine.balancer else ExpertBalance())
    )

    def launch(errand: Launch, done: Callable[[Result], None]) -> None:
        runner.submit(partial(engine.launch, errand.step, errand.lanes), done)

    deciding = config.quantization, {adapter.name: adapter.digest for adapter in adapters}
    fingerprint = fingerprint_of(
        checkpoint.config, engine.weight_hash, tokenizer, engine.pool.regions, *deciding
    )
    return Loaded(engine, launch, staging, staging.describe(place.topology.lane), tokenizer, fingerprint)


def _take_device(place: Place, share: float | None) -> tuple[torch.device, float]:
    """Also gives the rank's share of the device's memory, and leaves the pod's other ranks their cores."""
    several = place.local_ranks > 1
    name, sharers = place.device(torch.cuda.device_count() if several and torch.cuda.is_available() else 0)
    device = choose_device(name)
    if several and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // place.local_ranks))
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
