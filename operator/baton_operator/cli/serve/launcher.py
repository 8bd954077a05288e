"""The launcher of `baton serve`: it starts a router and the workers, announces them and stops them."""

import asyncio
import contextlib
import json
import os
import secrets
import shlex
import signal
import socket
import tempfile
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from baton_operator.api.spec import Spec, seconds
from baton_operator.cli.serve.adapter_log import AdapterLog
from baton_operator.cli.serve.host_config import HostConfig
from baton_operator.cli.serve.layout import HostLayout, ignored_fields
from baton_operator.cli.serve.machine import inspect_machine
from baton_operator.cli.serve.manifest_file import ManifestFile
from baton_operator.cli.serve.process import EXIT_SECONDS, ManagedProcess, StartupError, say
from baton_operator.cli.serve.sources import locate, secret_variables
from baton_operator.cli.serve.supervisor import WorkerSupervisor
from baton_operator.controller.reports import ReportError, fetch_report
from baton_operator.manifests.commands import router_arguments, store_arguments
from baton_operator.observe.failures import reason_of_code
from baton_runtime.claims import PVC_SCHEME
from baton_runtime.load import ADAPTER_STALLED, RouterReport
from baton_runtime.options import API_KEY_ENV, SECRET_ENV, STORE_PASSWORD_ENV

_REMINDER_SECONDS = 15
_ADAPTER_SECONDS = 0.5


@dataclass(frozen=True)
class ListenOptions:
    host: str
    port: int
    api_key: str | None


async def serve(
    spec: Spec,
    file: ManifestFile | None,
    lora_flags: Collection[str],
    listener: ListenOptions,
    exit_with_parent: bool,
) -> None:
    """Returns once told to stop, with every process gone. `lora_flags` names the adapters of `--lora`."""
    parent = os.getppid() if exit_with_parent else None
    machine = inspect_machine()
    for adapter in spec.adapters:  # any other fault of a manifest's adapter leaves the rest serving
        if adapter.name in lora_flags or adapter.source.startswith(PVC_SCHEME):
            locate(adapter.source, "adapter")
    located = spec.with_draft_model(lambda source: locate(source, "draft model"))
    store_port = _free_port() if spec.kv_store else 0
    layout = HostLayout(located, locate(spec.model, "model"), machine, store_port)
    address = _check_port(listener.host, listener.port)
    if ignored := ignored_fields(spec, machine):
        say("baton", f"ignoring {', '.join(ignored)}")
    if layout.limited_by_host:
        cards = layout.spec.autoscaling.max_gpus
        say("baton", f"scaling as if maxGpus were {cards}, since this host has {machine.gpus}")

    storage, in_file = {}, file.manifest.secrets if file else {}
    if ref := spec.storage_secret_ref:
        if ref.name in in_file:
            storage = secret_variables(ref.name, in_file)
        else:  # a manifest for a cluster need not have its Secret
            say("baton", "ignoring spec.storageSecretRef (add its Secret, or set its variables)")

    secret = secrets.token_urlsafe(32)
    environment = {**os.environ, SECRET_ENV: secret, "PYTHONUNBUFFERED": "1"}
    environment.pop(API_KEY_ENV, None)
    password = environment.pop(STORE_PASSWORD_ENV, None)
    with tempfile.TemporaryDirectory(prefix="baton-") as temporary:
        folder = Path(temporary, "workers")
        folder.mkdir()
        config = HostConfig(Path(temporary, "config.json"), spec, file, secret, listener.api_key, lora_flags)
        arguments = router_arguments(spec, f"dir:{folder}")
        arguments += [f"--host={address}", f"--live-config={config.path}"]
        key = {API_KEY_ENV: listener.api_key} if listener.api_key else {}
        key |= {STORE_PASSWORD_ENV: password} if password else {}
        router = ManagedProcess("router", arguments, environment | key, Path(temporary), listener.port)
        supervisor = WorkerSupervisor(layout, environment | storage | {SECRET_ENV: secret}, folder)
        store = None
        if spec.kv_store:
            store = ManagedProcess(
                "store", store_arguments(spec.kv_store), environment, Path(temporary), store_port
            )
        await _LocalService(layout, secret, config, router, store, supervisor).run(parent)


class _LocalService:
    def __init__(
        self,
        layout: HostLayout,
        secret: str,
        config: HostConfig,
        router: ManagedProcess,
        store: ManagedProcess | None,
        supervisor: WorkerSupervisor,
    ) -> None:
        self._layout, self._spec, self._secret, self._config = layout, layout.spec, secret, config
        self._router, self._store, self._supervisor = router, store, supervisor
        self._address = ""  # the router's
        self._adapter_log = AdapterLog()
        self._stopping = asyncio.Event()

    async def run(self, parent: int | None) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._on_signal, number)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            loop.add_signal_handler(signal.SIGHUP, self._kill)

        supervisor = self._supervisor
        router = asyncio.create_task(self._router.supervise(supervisor.started))
        store = [asyncio.create_task(self._store.supervise(supervisor.started))] if self._store else []
        supervisor.adjust()
        say("baton", f"serving {self._spec.model} with {', '.join(supervisor.names)}")
        watchers = [asyncio.create_task(self._announce()), supervisor.failure]
        watchers.append(asyncio.create_task(self._config.follow(lambda: self._address)))
        watchers.append(asyncio.create_task(self._log_adapters()))
        if parent is not None:
            watchers.append(asyncio.create_task(self._follow(parent)))
        if self._layout.scales:
            watchers.append(asyncio.create_task(supervisor.scale(lambda: self._address)))
        try:
            done, _ = await asyncio.wait([router, *store, *watchers], return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
            if supervisor.started.is_set():
                # The router first: it needs the workers for the requests that it is finishing.
                self._router.stop(signal.SIGTERM)
                await asyncio.wait([router], timeout=seconds(self._spec.rollout.drain_timeout) + EXIT_SECONDS)
                supervisor.stop(signal.SIGTERM)
                await supervisor.gone(EXIT_SECONDS)
        finally:
            self._kill()
            for task in watchers:
                task.cancel()
            await asyncio.gather(router, *store, supervisor.gone(), *watchers, return_exceptions=True)

    def _on_signal(self, number: signal.Signals) -> None:
        if not self._stopping.is_set():
            say("baton", "stopping once the running requests finish; Ctrl-C stops at once")
            self._stopping.set()
        elif number == signal.SIGINT:
            self._kill()

    def _kill(self) -> None:
        self._stopping.set()
        self._router.stop(signal.SIGKILL)
        self._supervisor.stop(signal.SIGKILL)
        if self._store:
            self._store.stop(signal.SIGKILL)

    async def _follow(self, parent: int) -> None:
        while os.getppid() == parent:
            await asyncio.sleep(0.2)
        self._kill()

    async def _announce(self) -> None:
        """Prints how to call the service once it answers. Returns when it is time to stop."""
        began = reminded = time.monotonic()
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(5)) as http:
            while not (url := await self._answering(http)):
                if self._stopping.is_set():
                    return
                if time.monotonic() - reminded > _REMINDER_SECONDS:
                    reminded = time.monotonic()
                    say("baton", f"still loading after {reminded - began:.0f} s")
                await asyncio.sleep(0.2)
        self._supervisor.started.set()
        variable = self._config.key_variable
        key = f", with the API key in ${variable}" if variable else ""
        print(f"Ready at {url} after {time.monotonic() - began:.0f} s. Try{key}:")
        print(curl_line(url, self._spec.served_name, variable), flush=True)
        await self._stopping.wait()

    async def _answering(self, http: aiohttp.ClientSession) -> str | None:
        """The router's URL, once it is ready, so is every worker, and no adapter is still loading."""
        with contextlib.suppress(OSError, aiohttp.ClientError, ReportError):
            host, _, port = self._router.address_file.read_text().rpartition(":")
            self._router.port = int(port)  # so that a restart keeps a port that was picked for it
            host = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
            self._address = f"{host}:{port}"
            url = f"http://{self._address}"
            async with http.get(f"{url}/ready") as ready:
                if ready.ok:
                    report = await fetch_report(http, self._address, self._secret)
                    if commit := next((worker.model_commit for worker in report.workers), ""):
                        self._supervisor.pin_model(commit)
                    count = sum(worker.ready for worker in report.workers)
                    if count == len(self._supervisor.names) and self._adapters_settled(report):
                        return url
        return None

    def _adapters_settled(self, report: RouterReport) -> bool:
        """No edit can repair an adapter of `--lora`, so its failure ends the start."""
        progress = self._adapter_log.update(self._config.adapters, report)
        faults = [fault for fault in progress.faults if fault.name in self._config.lora_flags]
        for fault in faults:
            if fault.reason != reason_of_code(ADAPTER_STALLED):  # it may only be a long download
                raise StartupError(f"adapter {fault.name!r}: {fault.cause}")
        return not (progress.loading or faults)

    async def _log_adapters(self) -> None:
        await self._supervisor.started.wait()
        async with aiohttp.ClientSession() as http:
            while True:
                await asyncio.sleep(_ADAPTER_SECONDS)
                if self._config.adapters or not self._adapter_log.is_empty:
                    with contextlib.suppress(ReportError):  # the router's `ManagedProcess` reports its end
                        report = await fetch_report(http, self._address, self._secret)
                        self._adapter_log.update(self._config.adapters, report)


def curl_line(url: str, model: str, key_variable: str | None) -> str:
    # A completion, not a chat, because a base model has no chat template.
    body = json.dumps(
        {"model": model, "prompt": "The capital of France is", "max_tokens": 8, "temperature": 0}
    )
    key = f' -H "Authorization: Bearer ${key_variable}"' if key_variable else ""
    target = shlex.quote(f"{url}/v1/completions")
    return f"curl {target} -H 'Content-Type: application/json'{key} -d {shlex.quote(body)}"


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as trial:
        return int(trial.getsockname()[1])


def _check_port(host: str, port: int) -> str:
    """The IP address of `host`. Fails before any model is loaded if the router could not listen there."""
    try:
        # IPv4 first, since `localhost` is often both and most clients try 127.0.0.1.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        with socket.socket(family) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StartupError(
            f"cannot listen on {host}:{port}: {cause}; choose another --host or --port"
        ) from None
    return str(address[0])
