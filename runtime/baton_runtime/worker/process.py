"""The entry point of a rank's process, which runs a `Leader` for rank 0 and a `Follower` for any other."""

import argparse
import logging

import uvloop

from baton_runtime.options import ConfigurationError, EngineOptions
from baton_runtime.parent_death import die_with_parent
from baton_runtime.worker.follower import Follower
from baton_runtime.worker.kernel_store import share_kernels
from baton_runtime.worker.leader import Leader
from baton_runtime.worker.pod import RankPlacement, check_address


def run(flags: argparse.Namespace, secret: str) -> int:
    options = EngineOptions.from_flags(flags)
    if flags.device_share is not None and not 0 < flags.device_share <= 1:
        raise ConfigurationError(f"--device-share {flags.device_share} must be above 0 and at most 1")
    if not 0 < flags.host_share <= 1:
        raise ConfigurationError(f"--host-share {flags.host_share} must be above 0 and at most 1")
    if flags.kv_store:
        check_address(flags.kv_store, "--kv-store")
        if options.host_cache_bytes == 0:
            raise ConfigurationError(
                "--kv-store is reached through the host cache, so --host-cache-size cannot be 0"
            )
    if not flags.advertise_host and flags.host in ("0.0.0.0", "::"):
        raise ConfigurationError(f"--host {flags.host} needs --advertise-host, the address that peers use")
    placement = RankPlacement.of(flags, options)
    if placement.local_rank:
        die_with_parent()
    else:  # before it starts the pod's other ranks
        share_kernels()
    if rank := placement.topology.rank:
        _name_in_logs(rank, quiet=placement.local_rank > 0)

    async def main() -> int:
        return await (Follower if rank else Leader)(flags, secret, options, placement).run()

    return uvloop.new_event_loop().run_until_complete(main())


def _name_in_logs(rank: int, quiet: bool) -> None:
    """A pod's ranks share its log, and while all is well they would all say the same."""

    def name(record: logging.LogRecord) -> bool:
        record.msg = f"rank {rank}: {record.msg}"
        return True

    for handler in logging.getLogger().handlers:
        handler.addFilter(name)
    if quiet:
        logging.getLogger("baton_runtime").setLevel(logging.WARNING)
