"""The router process: its socket, its parts and its shutdown."""

import argparse
import asyncio
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import uvicorn
import uvloop

from baton_runtime.descriptors import raise_descriptor_limit
from baton_runtime.live_config import keys_in
from baton_runtime.options import API_KEY_ENV, ROUTER_MEMORY_ENV, ROUTER_MEMORY_MIB, ConfigurationError
from baton_runtime.protocol.addresses import join_address, write_address_file
from baton_runtime.protocol.discovery import DiscoverySource, parse_source
from baton_runtime.router.http.app import build_app
from baton_runtime.router.http.config_route import ConfigRoute
from baton_runtime.router.http.connections import ClientConnection, ClientConnections
from baton_runtime.router.http.cors import with_cors
from baton_runtime.router.http.handler import RequestHandler
from baton_runtime.router.http.image_fetch import ImageFetcher
from baton_runtime.router.http.middleware import RequestMiddleware
from baton_runtime.router.http.responses import ResponseRoutes
from baton_runtime.router.metrics import RouterMetrics
from baton_runtime.router.peers import PeerSettings, RouterPeers
from baton_runtime.router.recorder import RequestRecorder, request_log
from baton_runtime.router.requests.pipeline import RequestPipeline
from baton_runtime.router.resources.allocator import return_freed_memory, spare_full_collections
from baton_runtime.router.resources.memory_budget import DEFAULT_BYTES, MemoryBudget
from baton_runtime.router.responses.background import BackgroundResponses
from baton_runtime.router.rollout.checker import AnswerChecker
from baton_runtime.router.store.settings import StoreSettings
from baton_runtime.router.tenants.config_file import ConfigFile
from baton_runtime.router.tenants.directory import TenantDirectory
from baton_runtime.router.tenants.limits import RateLimiter
from baton_runtime.router.tracing.interface import RequestTracer
from baton_runtime.router.tracing.settings import tracer_from_environment
from baton_runtime.router.workers.fleet import WorkerFleet

log = logging.getLogger(__name__)

# A Service goes on sending connections to a terminating pod until every node has heard of it.
ENDPOINT_LAG_SECONDS = 5.0
LAST_WRITE_SECONDS = 1.0
# The last router in a cluster waits this long for a new one, to which it can give its stored responses.
SUCCESSOR_SECONDS = 20.0
BACKLOG = 4096
# uvloop accepts one connection from each descriptor in a turn of the loop. A busy router's turns are long, so
# with one descriptor, a new client would wait for seconds behind another's burst of connections.
ACCEPTS_PER_TURN = 16
# What the kernel keeps unsent for a client. It would take megabytes, which count against the pod too.
KERNEL_UNSENT_BYTES = 128 << 10


class _UvicornServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """`run` handles them: uvicorn would stop listening at once."""
        yield


class RouterServer:
    def __init__(
        self,
        model_name: str,
        sources: Sequence[DiscoverySource],
        secret: str,
        api_key: str,
        hold_timeout: float = 0,
        fetcher: ImageFetcher | None = None,
        adapters: Sequence[str] = (),
        budget_bytes: int = DEFAULT_BYTES,
        allowed_origins: Sequence[str] = (),
        store: StoreSettings = StoreSettings(),  # noqa: B008
        peers: PeerSettings = PeerSettings(),  # noqa: B008
        live_config: Path | None = None,
        tracer: RequestTracer | None = None,
    ) -> None:
        self._leaving = False
        self._successor_due = 0.0
        self.directory = directory = TenantDirectory(secret, api_key)
        self._config_file = ConfigFile(live_config, directory) if live_config else None
        self.fleet = fleet = WorkerFleet(sources, secret, hold_timeout, adapters)
        self._checker = checker = AnswerChecker(fleet)
        fleet.configure(directory.config)
        directory.on_change += lambda: fleet.configure(directory.config), checker.config_changed
        self.budget, self.connections = MemoryBudget(budget_bytes), ClientConnections()
        metrics = RouterMetrics(fleet, self.budget, model_name)
        metrics.usage.declare(directory.tenants)
        directory.on_change.append(lambda: metrics.usage.declare(directory.tenants))
        recorder = RequestRecorder(metrics, tracer)
        pipeline = RequestPipeline(fleet, model_name, fetcher)
        self.peers = RouterPeers(peers, secret)
        self._limiter = limiter = RateLimiter(self.peers, directory)
        self.store = store.open(self.peers, self.budget, metrics.evictions.inc)
        self._background = BackgroundResponses(
            self.store, pipeline, self.budget, recorder, directory, limiter
        )
        self._handler = RequestHandler(pipeline, self.budget)
        responses = ResponseRoutes(self.store, pipeline, self._background)
        config_route = ConfigRoute(directory, secret)
        app = build_app(
            model_name,
            self._handler,
            responses,
            fleet,
            checker,
            metrics,
            directory,
            config_route,
            lambda: self._leaving,
        )
        guarded = RequestMiddleware(
            app, recorder, fleet.demand, directory, limiter, secret=secret, leaving=lambda: self._leaving
        )
        config = uvicorn.Config(
            with_cors(guarded, allowed_origins),
            interface="asgi3",
            http=partial(ClientConnection, self.connections),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
        )
        self._server = _UvicornServer(config)

    async def serve(self, listener: socket.socket) -> None:
        with suppress(OSError):  # a sandbox's kernel may lack it
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, KERNEL_UNSENT_BYTES)
        async with asyncio.TaskGroup() as tasks:
            parts = [
                tasks.create_task(part.run())
                for part in (
                    self.fleet.registry,
                    self.fleet.transfer_health,
                    self._checker,
                    self.connections,
                    self.peers,
                    self.store,
                )
            ]
            parts.append(tasks.create_task(self._limiter.run()))
            if self._config_file:
                parts.append(tasks.create_task(self._config_file.run()))
            claims = tasks.create_task(self._background.run())
            await self._server.serve([listener, *(listener.dup() for _ in range(ACCEPTS_PER_TURN - 1))])
            await self.store.wait_for_successor(self._successor_due - time.monotonic())
            claims.cancel()
            await self._background.hand_over()
            await self.store.close()
            self._limiter.report()
            self.peers.close()
            for part in reversed(parts):
                part.cancel()

    def leave(self, lag: float, timeout: float) -> None:
        """Fail `/ready` now, stop listening after `lag`, and end what is still under way after `timeout`."""
        log.info("leaving: requests under way have %g s to finish", timeout)
        self._leaving = True
        self._successor_due = time.monotonic() + (min(SUCCESSOR_SECONDS, timeout) if lag else 0)
        self.peers.leave()
        self.store.leave()
        loop = asyncio.get_running_loop()
        loop.call_later(min(lag, timeout), setattr, self._server, "should_exit", True)
        loop.call_later(min(lag, timeout), self.fleet.demand.close)
        loop.call_later(timeout, self._handler.abort_all)
        # A client that reads nothing does not even take the error.
        loop.call_later(timeout + LAST_WRITE_SECONDS, self.connections.abort)


def run(flags: argparse.Namespace, secret: str) -> int:
    sources = [parse_source(text) for text in flags.workers]
    api_key = os.environ.get(API_KEY_ENV, "").strip()
    if API_KEY_ENV in os.environ and not keys_in(os.fsencode(api_key)):
        raise ConfigurationError(
            f"the API key (${API_KEY_ENV}) is blank; leave it unset to serve without one"
        )
    fetcher = ImageFetcher(flags.allowed_image_host) if flags.allowed_image_host else None
    budget_bytes = _budget_bytes(os.environ.get(ROUTER_MEMORY_ENV, "0"))
    store, peers = StoreSettings.from_flags(flags), PeerSettings.from_flags(flags)
    listener = _listen(flags.host, flags.port)
    # Prompts are tokenized one to a thread, so the library's own pool, one thread a core, would only idle.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    raise_descriptor_limit()  # each client takes one
    return_freed_memory()
    request_log.addHandler(logging.StreamHandler(sys.stdout))
    request_log.propagate = False
    tracer = tracer_from_environment()

    async def main() -> None:
        router = RouterServer(
            flags.served_model_name,
            sources,
            secret,
            api_key,
            flags.hold_timeout,
            fetcher,
            flags.served_adapter_name,
            budget_bytes,
            allowed_origins=flags.allowed_origin,
            store=store,
            peers=peers,
            live_config=Path(flags.live_config) if flags.live_config else None,
            tracer=tracer,
        )
        lag = ENDPOINT_LAG_SECONDS if any(text.startswith("dns:") for text in flags.workers) else 0
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, router.leave, lag, flags.drain_timeout)
        loop.add_signal_handler(signal.SIGINT, router.leave, 0, 0)
        port = listener.getsockname()[1]
        if flags.address_file:
            write_address_file(flags.address_file, flags.host, port)
        log.info("router for %s listens on %s", flags.served_model_name, join_address(flags.host, port))
        spare_full_collections()
        sys.setswitchinterval(0.001)  # or the loop waits 5 ms for each busy thread, at every turn
        await router.serve(listener)

    uvloop.run(main())
    if tracer:
        tracer.close()
    return 0


def _budget_bytes(mebibytes: str) -> int:
    """All the memory beyond the default goes to requests. With less, the limits stay as they are."""
    if not mebibytes.isdecimal():
        raise ConfigurationError(f"${ROUTER_MEMORY_ENV} must be a whole number of MiB, not {mebibytes!r}")
    return DEFAULT_BYTES + (max(int(mebibytes) - ROUTER_MEMORY_MIB, 0) << 20)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::")
    except (OSError, OverflowError, ValueError) as error:
        advice = "choose another --host or --port"
        raise ConfigurationError(f"cannot listen on {join_address(host, port)}: {error}; {advice}") from None
