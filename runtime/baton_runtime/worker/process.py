"""A worker's life: listen, load, serve, drain."""

import argparse
import asyncio
import gc
import logging
import os
import signal
import time
from typing import TYPE_CHECKING, Any

import uvloop

from baton_runtime.addresses import write_address_file
from baton_runtime.options import ConfigurationError, EngineOptions
from baton_runtime.transfer.bootstrap import BootstrapServer
from baton_runtime.worker.runner import Runner

if TYPE_CHECKING:
    from baton_runtime.worker.loading import Loaded

log = logging.getLogger(__name__)

# No replacement starts until a worker that restarts itself has gone, so it hands over early.
WORN_OUT_DRAIN_SECONDS = 10


def run(flags: argparse.Namespace, secret: str) -> int:
    options = EngineOptions.from_flags(flags)
    if not 0 < flags.device_share <= 1:
        raise ConfigurationError(f"--device-share {flags.device_share} must be above 0 and at most 1")
    if not flags.advertise_host and flags.host in ("0.0.0.0", "::"):
        raise ConfigurationError(f"--host {flags.host} needs --advertise-host, the address that peers use")
    return uvloop.new_event_loop().run_until_complete(_live(flags, secret, options))


async def _live(flags: argparse.Namespace, secret: str, options: EngineOptions) -> int:
    began, loop, runner = time.monotonic(), asyncio.get_running_loop(), Runner()
    service = None
    leave = asyncio.Event()

    def unhealthy() -> str | None:
        if service and service.hung:
            return f"a step has run for over {options.watchdog_timeout:g} s (--watchdog-timeout)"
        return None

    def unready() -> str | None:
        return "loading" if not service else "draining" if leave.is_set() else unhealthy()

    def on_signal() -> None:
        if not service:
            os._exit(0)
        leave.set()

    def load() -> "Loaded":
        from baton_runtime.worker.loading import load  # torch takes seconds, and probes must be answered

        return load(flags, options)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, on_signal)
    loop.set_exception_handler(_exit_on_bug)
    server = BootstrapServer(secret, unhealthy, unready)
    try:
        port = await server.start(flags.host, flags.port)
    except OSError as error:
        raise ConfigurationError(f"cannot listen on {flags.host} port {flags.port}: {error}") from None
    if flags.address_file:
        write_address_file(flags.address_file, flags.advertise_host or flags.host, port)

    loaded = await runner.call(load)
    from baton_runtime.worker.service import Service, time_solo_step

    solo = await runner.call(lambda: time_solo_step(loaded.engine)) if flags.role == "decode" else 0
    service = Service(
        flags.role,
        flags.host,
        secret,
        options,
        loaded.fingerprint,
        loaded.engine,
        loaded.staging,
        runner,
        solo,
        leave.set,
    )
    server.publish(service.info, loaded.tokenizer)
    gc.freeze()  # a full collection over torch's objects would stall every stream
    log.info("ready after %.1f s, with fingerprint %s", time.monotonic() - began, loaded.fingerprint)

    await leave.wait()
    timeout = min(flags.drain_timeout, WORN_OUT_DRAIN_SECONDS) if service.worn_out else flags.drain_timeout
    log.info("draining for up to %g s", timeout)
    await service.drain(timeout)
    await server.stop()
    await asyncio.sleep(0.2)  # ZMQ's own thread sends the last messages
    return 1 if service.worn_out or service.hung else 0


def _exit_on_bug(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """A callback that raised may have left pages half accounted for. Routers resume the requests."""
    log.error("%s", context["message"], exc_info=context.get("exception"))
    if "handle" in context:
        os._exit(1)
