"""The bootstrap server and its client. It answers probes, and tells peers how to reach the worker."""

import hmac
import re
from collections.abc import Callable
from typing import TypeVar

import aiohttp
import msgspec
from aiohttp import web

from baton_runtime.load import DownloadReport
from baton_runtime.protocol.messages import VERSION
from baton_runtime.protocol.worker_info import TokenizerFiles, WorkerInfo

_DOWNLOAD_HEADER = "Baton-Download"

T = TypeVar("T")


class BootstrapError(Exception):
    """The worker at an address cannot be used now."""


class IncompatiblePeer(BootstrapError):
    """It belongs to another service or speaks another protocol."""


class StillLoading(BootstrapError):
    """Its process runs, and has not loaded the model yet."""

    download: DownloadReport | None = None


class NotALeader(BootstrapError):
    """It is a later node of a replica, which only that replica's leader speaks for."""


def _authorization(secret: str) -> str:
    # Derived, because it crosses the network in clear, and the connections' keys come from the same secret.
    return "Bearer " + hmac.digest(secret.encode(), b"bootstrap", "sha256").hex()


class BootstrapServer:
    """Listens from the start of the process, so that probes are answered while the model loads.

    `unhealthy` and `unready` return the reason for a 503, or None.
    """

    def __init__(
        self,
        secret: str,
        unhealthy: Callable[[], str | None],
        unready: Callable[[], str | None],
        *,
        is_follower: bool = False,
    ) -> None:
        self._authorization = _authorization(secret).encode()
        self._probes = {"/health": unhealthy, "/ready": unready}
        self._documents: dict[str, bytes] = {}
        self._fingerprint = ""  # until `publish`
        self._is_follower = is_follower
        self._progress: dict[str, str] = {}
        app = web.Application()
        app.add_routes([web.get(path, self._probe) for path in self._probes])
        app.add_routes([web.get(path, self._document) for path in ("/bootstrap", "/tokenizer")])
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)

    async def start(self, host: str, port: int) -> int:
        await self._runner.setup()
        await web.TCPSite(self._runner, host, port).start()
        return int(self._runner.addresses[0][1])

    async def stop(self) -> None:
        await self._runner.cleanup()

    def publish(self, info: WorkerInfo, tokenizer: TokenizerFiles) -> None:
        self._documents["/bootstrap"] = msgspec.json.encode(info)
        self._documents["/tokenizer"] = msgspec.json.encode(tokenizer)
        self._fingerprint = info.fingerprint

    def note_download(self, done: int, total: int) -> None:
        """Any thread may call it."""
        self._progress = {_DOWNLOAD_HEADER: f"{done}/{total}"} if done < total else {}

    async def _probe(self, request: web.Request) -> web.Response:
        reason = self._probes[request.path]()
        return web.Response(status=503 if reason else 200, text=reason or "ok")

    async def _document(self, request: web.Request) -> web.Response:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, self._authorization):
            return web.Response(status=401, text="the service secret differs")
        if self._is_follower:
            return web.Response(status=421, text="this is a follower: ask its leader")
        if not self._documents:
            return web.Response(status=503, text="the model is loading", headers=self._progress)
        if request.query.get("fingerprint", self._fingerprint) != self._fingerprint:
            return web.Response(status=409, text="this worker serves another fingerprint")
        return web.Response(body=self._documents[request.path], content_type="application/json")


async def look_up(address: str, secret: str, timeout: float) -> WorkerInfo:
    info = await _fetch(address, "/bootstrap", secret, timeout, WorkerInfo)
    if info.version != VERSION:
        raise IncompatiblePeer(f"{address} speaks protocol version {info.version}, not {VERSION}")
    return info


async def fetch_tokenizer(address: str, secret: str, fingerprint: str, timeout: float) -> TokenizerFiles:
    return await _fetch(address, f"/tokenizer?fingerprint={fingerprint}", secret, timeout, TokenizerFiles)


async def _fetch(address: str, path: str, secret: str, timeout: float, kind: type[T]) -> T:
    headers = {"Authorization": _authorization(secret)}
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout)) as http,
            http.get(f"http://{address}{path}", headers=headers, allow_redirects=False) as reply,
        ):
            body = await reply.read()
    except TimeoutError:
        raise BootstrapError(f"{address} did not answer within {timeout:g} s") from None
    except aiohttp.ClientError as error:
        raise BootstrapError(f"{address} cannot be reached: {error}") from None
    if reply.status == 401:
        raise IncompatiblePeer(f"{address} has another service secret")
    if reply.status == 421:
        raise NotALeader(f"{address} is a follower of another worker")
    if reply.status == 503:
        loading = StillLoading(f"{address} says that the model is loading")
        if sizes := re.fullmatch("([0-9]{1,18})/([1-9][0-9]{0,17})", reply.headers.get(_DOWNLOAD_HEADER, "")):
            loading.download = DownloadReport(int(sizes[1]), int(sizes[2]))
        raise loading
    if reply.status != 200:
        raise BootstrapError(f"{address} answered {reply.status}: {body[:200].decode(errors='replace')!r}")
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.DecodeError as error:
        raise IncompatiblePeer(f"{address} is not a worker of this protocol version: {error}") from None
