"""The HTTP client of `baton bench`, which finds the model's name and times each request."""

import json
from time import perf_counter
from typing import NamedTuple, Self

import aiohttp

from baton_runtime.options import API_KEY_ENV
from baton_runtime.tools.bench.stream import ReportedUsage, StreamError, TimedStream, error_message

_CONNECT_SECONDS = 30
# Below servers' own idle limits: a request on a connection that is just being closed would fail.
_KEEP_ALIVE_SECONDS = 1


class ServerError(Exception):
    """The server cannot be measured at all."""


class AnsweredRequest(NamedTuple):
    ttft: float
    e2e: float
    usage: ReportedUsage
    asked_tokens: int


class FailedRequest(NamedTuple):
    cause: str
    detail: str


class BenchClient:
    def __init__(self, url: str, api_key: str, chat: bool, timeout: float) -> None:
        """`url` is the base that an OpenAI client takes. `timeout` bounds a silence, not a request."""
        self._url, self._api_key, self._timeout = url, api_key, timeout
        self._route = url + ("/chat/completions" if chat else "/completions")
        authorization = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=min(timeout, _CONNECT_SECONDS), sock_read=timeout),
            # A compressing proxy would hold tokens back, and a cookie could pin all load to one replica.
            headers={"Content-Type": "application/json", "Accept-Encoding": "identity", **authorization},
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def model(self) -> str:
        url = f"{self._url}/models"
        try:
            async with self._http.get(url, allow_redirects=False) as reply:
                if reply.status != 200:
                    raise ServerError(f"{url} answered {reply.status}: {await self._refusal(reply)}")
                cards = json.loads(await reply.read())["data"]
                listed = {str(card["id"]): card.get("parent") for card in cards}
                names = [name for name, parent in listed.items() if parent not in listed]  # no adapters
        except (aiohttp.ClientError, OSError) as error:
            raise ServerError(f"cannot reach {url}: {self._failure(error).detail}") from None
        except (ValueError, LookupError, TypeError):
            raise ServerError(f"{url} is not a list of models; check the URL, or give --model") from None
        if len(names) != 1:
            raise ServerError(f"{url} lists {', '.join(names[:10]) or 'no model'}; name one with --model")
        return names[0]

    async def send(self, body: bytes, asked_tokens: int, since: float) -> AnsweredRequest | FailedRequest:
        """Latencies count from `since`, a reading of `perf_counter`."""
        stream = TimedStream()
        try:
            async with self._http.post(self._route, data=body, allow_redirects=False) as reply:
                if reply.status != 200:
                    return FailedRequest(f"http_{reply.status}", await self._refusal(reply))
                while data := await reply.content.readany():
                    stream.feed(data, perf_counter())
            first_at, last_at, usage = stream.finish()
        except StreamError as error:
            return FailedRequest(error.cause, str(error))
        except (aiohttp.ClientError, OSError) as error:
            return self._failure(error)
        return AnsweredRequest(first_at - since, last_at - since, usage, asked_tokens)

    async def _refusal(self, reply: aiohttp.ClientResponse) -> str:
        if reply.status == 401:  # not the server's words, which may quote the key
            fault = "refused the API key in" if self._api_key else "needs an API key; give"
            return f"the server {fault} --api-key or ${API_KEY_ENV}"
        if location := reply.headers.get("Location"):
            return f"redirected to {location}"
        text = await reply.text(errors="replace")
        try:
            return error_message(json.loads(text))
        except ValueError:
            return error_message(text or reply.reason)

    def _failure(self, error: Exception) -> FailedRequest:
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            return FailedRequest("connect", error_message(error))
        if isinstance(error, TimeoutError):
            return FailedRequest("timeout", f"the server sent nothing for {self._timeout:g} s (--timeout)")
        return FailedRequest("disconnected", error_message(error) or type(error).__name__)
