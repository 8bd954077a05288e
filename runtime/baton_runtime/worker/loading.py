"""From a model's name to an engine that is ready to step."""

import argparse
import logging
from dataclasses import dataclass

import torch

from baton_runtime.checkpoint import Checkpoint
from baton_runtime.engine.assembly import assemble, explaining_out_of_memory
from baton_runtime.engine.devices import choose_device
from baton_runtime.engine.engine import Engine
from baton_runtime.engine.grammars import Grammars
from baton_runtime.models.catalog import read_config
from baton_runtime.options import ConfigurationError, EngineOptions
from baton_runtime.protocol import TokenizerFiles
from baton_runtime.transfer.local import LocalTransport
from baton_runtime.transfer.mooncake import MooncakeTransport, import_engine
from baton_runtime.transfer.staging import StagingSlots
from baton_runtime.transfer.transport import Transport

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    engine: Engine
    staging: StagingSlots
    tokenizer: TokenizerFiles
    fingerprint: str


def load(flags: argparse.Namespace, options: EngineOptions) -> Loaded:
    """Whatever can be refused quickly comes before the weights."""
    device = choose_device(flags.device)
    checkpoint = Checkpoint(flags.model, flags.model_revision)
    config = read_config(checkpoint.config, options.context_length)
    tokenizer = checkpoint.tokenizer_files(options)
    transport = _transport(options, flags.advertise_host or flags.host, device)
    weights = checkpoint.weight_files()
    engine = assemble(config, weights, options, device, flags.device_share, samples=flags.role == "decode")
    if flags.role == "decode":
        engine.shaping.grammars = Grammars(tokenizer, engine.limits)
    with explaining_out_of_memory(device):
        staging = StagingSlots(engine.pool, transport, flags.role == "prefill")
        if device.type == "cuda":
            engine.rehearse()  # again, now that all memory is taken: better to fail here than on a request
    return Loaded(engine, staging, tokenizer, checkpoint.fingerprint(weights, tokenizer, engine.pool.regions))


def _transport(options: EngineOptions, host: str, device: torch.device) -> Transport:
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
    return MooncakeTransport(host, device, options.transfer_protocol, options.disaggregation_ib_device)
