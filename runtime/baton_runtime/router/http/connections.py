"""Limits on client connections: their number, the size of their headers, and their timeouts.

uvicorn limits none of these, so `ClientConnection` extends its protocol.
"""

import asyncio
import resource
from operator import attrgetter
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from baton_runtime.api.anthropic.errors import anthropic_error_body, speaks_anthropic
from baton_runtime.api.errors import ApiError, overloaded, unavailable
from baton_runtime.router.http.middleware import OPEN_ROUTES

MAX_CONNECTIONS = 8192
# Beyond those, for these routes and for a lighter user to take a place. A full router that failed its
# liveness probe would be killed.
MAX_EXTRA, EXTRA_ROUTES = 64, (*OPEN_ROUTES, "/load", "/config")
MAX_HEAD_BYTES = 64 << 10  # the request line and the headers; likewise a chunked body's trailers
MAX_HEADERS = 128
MAX_PIPELINED_BYTES = 16 << 10
# Of connections that have sent a part of a head, and of those that are slow with what is left of a request.
MAX_UNFINISHED = 256
HEAD_SECONDS = 10
UPLOAD_SECONDS = 15  # of silence, or of lagging behind this rate:
UPLOAD_BYTES_PER_SECOND = 8 << 10
LEAVING_SECONDS = 3  # for an upload to end, once the router has stopped listening
UNREAD_SECONDS = 30
# Closing with unread input resets the connection, and the client would never see why it was refused.
LINGER_SECONDS = 2
# Longer than clients and proxies keep an idle connection, so that they never reuse one as it closes.
IDLE_SECONDS = 620


class ClientConnections:
    """Its clock counts its own sweeps, so a router that was itself paused blames no client."""

    def __init__(self) -> None:
        self.now = 0
        self.all: set[ClientConnection] = set()
        # Each is in order of arrival. `spare` has those with no request under way.
        self.spare: dict[ClientConnection, None] = {}
        self.heads: dict[ClientConnection, None] = {}
        self.extra: dict[ClientConnection, None] = {}
        # Those accepted in this turn of the loop are not yet known to be idle.
        self.unread: set[ClientConnection] = set()
        self._slow: list[ClientConnection] = []  # as of the last sweep, with the slowest last
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.limit = min(MAX_CONNECTIONS, descriptors * 3 // 4) if descriptors > 0 else MAX_CONNECTIONS

    async def run(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.sweep()

    def sweep(self) -> None:
        self.now += 1
        for connection in list(self.all):
            connection.check()
        self._slow = sorted(
            (each for each in self.all if each.awaited_seconds), key=attrgetter("awaited_seconds")
        )
        for connection in [each for each in self._slow if each in self.spare][MAX_UNFINISHED:]:
            connection.abort()

    def make_way(self) -> bool:
        """Whether one more fits, after closing the one idle for longest, or else the slowest client's."""
        idle = (each for each in self.spare if each not in self.extra and each not in self.unread)
        if self._is_full() and (oldest := next(idle, None)):
            oldest.abort()
        while self._slow and self._is_full():
            if (connection := self._slow.pop()).awaited_seconds:
                connection.abort()
        return not self._is_full()

    def _is_full(self) -> bool:
        return len(self.all) - len(self.extra) >= self.limit

    def abort(self) -> None:
        for connection in list(self.all):
            connection.abort()


class _Pipelined(Exception):
    pass


class _HeadJoiner:
    """One response's transport. Its head leaves in one packet with the start of its body."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""
        self.is_closing = transport.is_closing
        self._is_first = True

    def write(self, data: bytes) -> None:
        if self._is_first and not data.startswith(STATUS_LINE[100]):
            self._is_first, self._head = False, data
            asyncio.get_running_loop().call_soon(self._flush)
        else:
            data, self._head = self._head + data, b""
            self._transport.write(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._head and not self.is_closing():
            self.write(b"")


class ClientConnection(HttpToolsProtocol):
    """It parses one request at a time, since uvicorn would queue any number that are pipelined.

    If too many bytes of those wait, it closes after the answer, and the client must send them again.
    """

    def __init__(self, connections: ClientConnections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._all, self.url = connections, b""
        self._since = connections.now  # it fell idle, or began its head or its body
        self._head_bytes = 0
        self._body_left = 0  # by its Content-Length
        self._pipelined = b""
        self._upload_due: float | None = None  # while a body arrives
        self._behind_since: int | None = None  # while its answer waits in the router
        self._read_at = 0  # it last took some of that
        self._closes_at: int | None = None
        self._leaving_at: int | None = None
        self._deaf = False

    @property
    def awaited_seconds(self) -> float:
        since = self._since if self._upload_due is not None else self._behind_since
        return 0 if since is None else self._all.now - since

    @property
    def is_extra(self) -> bool:
        return self in self._all.extra

    @property
    def has_begun_answer(self) -> bool:
        return self.cycle is None or self.cycle.response_started

    def why_extra(self) -> ApiError:
        return overloaded(f"this router has {self._all.limit:,} requests under way", "router_connections")

    def take_place_of(self, other: "ClientConnection") -> None:
        """The other's request was refused. It stays open as an extra one, for its client to learn so."""
        del self._all.extra[self]
        if other in self._all.all:
            self._all.extra[other] = None

    def can_be_refused(self) -> bool:
        """Whether it has a request with no part of an answer, neither sent nor generated."""
        if not self._is_answering() or self.cycle.response_started:
            return False
        stats = self.cycle.scope.get("stats")
        return not (stats and stats.first_token_at)  # type: ignore[attr-defined]

    def drop(self, error: ApiError) -> None:
        if self._closes_at is not None or self not in self._all.all:
            return
        self._all.heads.pop(self, None)
        answering = self._is_answering()
        if answering:
            if stats := self.cycle.scope.get("stats"):
                stats.failed(error)  # type: ignore[attr-defined]
                if not self.cycle.response_started:
                    stats.status = error.status  # type: ignore[attr-defined]
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        answered = self.cycle and self.cycle.response_started and (answering or self._upload_due is not None)
        if answered or self._behind_since is not None or self.transport.is_closing():
            self.abort()
            return
        is_anthropic = speaks_anthropic(self.url.decode(errors="replace"), self.headers or ())
        body = anthropic_error_body(error) if is_anthropic else error.body()
        headers = {"content-type": "application/json", "content-length": len(body), "connection": "close"}
        lines = "".join(f"{name}: {value}\r\n" for name, value in (headers | error.headers).items())
        self.transport.write(STATUS_LINE[error.status] + lines.encode() + b"\r\n" + body)
        self.transport.write_eof()
        self._all.spare[self] = None
        self._deaf, self._closes_at = True, self._all.now + LINGER_SECONDS
        self.parser, self.headers, self.url = None, [], b""  # type: ignore[assignment]
        self.scope = {}  # type: ignore[typeddict-item]
        self.flow.resume_reading()

    def abort(self) -> None:
        self._forget()
        self.transport.abort()

    def check(self) -> None:
        now = self._all.now
        if self._closes_at is not None:
            if now > self._closes_at:
                self.abort()
        elif self.flow.write_paused or (not self._is_answering() and self.transport.get_write_buffer_size()):
            if self._behind_since is None:
                self._behind_since = self._read_at = now
            if now - self._read_at > UNREAD_SECONDS:
                self.drop(_too_slow("the answer was not read"))
        else:
            self._behind_since = None
            self._check_input(now)

    def _check_input(self, now: int) -> None:
        if self._upload_due is not None:
            if self._leaving_at is not None and now > self._leaving_at + LEAVING_SECONDS:
                self.drop(unavailable("the router shut down before this body had arrived", "shutting_down"))
            elif now > self._upload_due:
                rate = f"{UPLOAD_BYTES_PER_SECOND >> 10} KiB a second"
                self.drop(_too_slow(f"the body stalled, or lagged behind {rate}, for {UPLOAD_SECONDS} s"))
        elif self in self._all.heads:
            if now - self._since > HEAD_SECONDS:
                self.drop(_too_slow(f"the request's headers took more than {HEAD_SECONDS} s"))
        elif self in self._all.spare and now - self._since > IDLE_SECONDS:
            self.transport.close()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        everyone = self._all
        if not everyone.make_way():
            everyone.extra[self] = None
        everyone.all.add(self)
        everyone.spare[self] = None
        everyone.unread.add(self)
        self.loop.call_soon(everyone.unread.discard, self)
        if len(everyone.extra) > MAX_EXTRA:
            next(iter(everyone.extra)).abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        super().connection_lost(exc)
        # An unfinished request refers back to its connection, and full collections are rare.
        self.cycle, self.scope = None, {}  # type: ignore[assignment,typeddict-item]

    def data_received(self, data: bytes) -> None:
        """Feeds the parser up to the end of a request, and no more at a time than a head may still have."""
        data, self._pipelined, start = self._pipelined + data, b"", 0
        while start < len(data) and not self._deaf and not self.transport.is_closing():
            if self._is_busy():
                if len(data) - start > MAX_PIPELINED_BYTES:
                    self._hear_no_more()
                else:
                    self._pipelined = data[start:]
                return
            end = start + MAX_HEAD_BYTES - self._head_bytes
            if self._upload_due is None:
                end = blank + 4 if (blank := data.find(b"\r\n\r\n", start, end)) >= 0 else end
            elif self._body_left:
                end = start + self._body_left
            self._feed(data[start:end])
            start = end
        if len(self._all.heads) > MAX_UNFINISHED:
            next(iter(self._all.heads)).abort()

    def _feed(self, part: bytes) -> None:
        self._head_bytes += len(part)
        try:
            self.parser.feed_data(part)
        except httptools.HttpParserUpgrade:  # none is offered, and the parser skips such a request's body
            self._hear_no_more()
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, _Pipelined):
                self._hear_no_more()
            elif isinstance(error.__context__, ApiError):
                self.drop(error.__context__)
            else:
                self.drop(ApiError(400, "invalid_http", "the request is not valid HTTP/1.1"))
        if self._head_bytes >= MAX_HEAD_BYTES:
            self.drop(_too_large(f"{MAX_HEAD_BYTES >> 10} KiB of headers, with its URL"))

    def _hear_no_more(self) -> None:
        self._deaf = True
        self._close_after_answer()

    def on_message_begin(self) -> None:
        if self._is_busy():  # it came in one piece with the end of a chunked body
            raise _Pipelined
        super().on_message_begin()
        self._since, self._behind_since = self._all.now, None
        self._all.spare.pop(self, None)
        self._all.spare[self] = self._all.heads[self] = None

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._upload_due is not None:  # a trailer, which nothing reads
            return
        if len(self.headers) == MAX_HEADERS:
            raise _too_large(f"{MAX_HEADERS} headers")
        super().on_header(name, value)
        if self.headers[-1][0] == b"content-length":  # the parser has checked it
            self._body_left = int(value)

    def on_headers_complete(self) -> None:
        if self in self._all.extra:
            path = self.url.partition(b"?")[0].decode(errors="replace")
            if self._all.make_way():
                del self._all.extra[self]
            elif path not in EXTRA_ROUTES and self.parser.get_method() != b"POST":
                raise self.why_extra()  # the handler decides on a POST, once it knows the user
        self.scope["connection"] = self  # type: ignore[typeddict-unknown-key]
        super().on_headers_complete()
        if self.scope["method"] == "POST" and self.cycle:
            self.cycle.transport = _HeadJoiner(self.transport)  # type: ignore[assignment]
        self._all.heads.pop(self, None)
        self._all.spare.pop(self, None)
        self._head_bytes, self._since, self._upload_due = 0, self._all.now, self._all.now + UPLOAD_SECONDS

    def on_body(self, body: bytes) -> None:
        assert self._upload_due is not None
        earned = self._upload_due + len(body) / UPLOAD_BYTES_PER_SECOND
        self._head_bytes, self._upload_due = 0, min(earned, self._all.now + UPLOAD_SECONDS)
        self._body_left = max(self._body_left - len(body), 0)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes, self._upload_due = 0, None
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        # `check` closes idle connections. uvicorn's timer would also keep one that was reset, until it fires.
        self._unset_keepalive_if_required()
        # uvicorn would keep all of this for as long as the connection is idle.
        self.scope = self.cycle.scope = {}  # type: ignore[typeddict-item]
        self.headers, self.url, self.cycle.body = [], b"", bytearray()
        self._since = self._all.now
        if self in self._all.all:
            self._all.spare[self] = None
        self._go_on()

    def resume_writing(self) -> None:
        self._read_at = self._all.now
        super().resume_writing()
        self._go_on()

    def shutdown(self) -> None:
        self._leaving_at = self._all.now
        self._close_after_answer()

    def _close_after_answer(self) -> None:
        if self._closes_at is None:
            super().shutdown()

    def _go_on(self) -> None:
        if self._pipelined:
            self.loop.call_soon(self.data_received, b"")

    def _is_busy(self) -> bool:
        """Whether a further request would have to wait."""
        return self._upload_due is None and (self._is_answering() or self.flow.write_paused)

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _forget(self) -> None:
        self._all.all.discard(self)
        self._all.spare.pop(self, None)
        self._all.heads.pop(self, None)
        self._all.extra.pop(self, None)


def _too_slow(message: str) -> ApiError:
    return ApiError(408, "request_timeout", message)


def _too_large(limit: str) -> ApiError:
    return ApiError(431, "headers_too_large", f"the request has more than {limit}")
