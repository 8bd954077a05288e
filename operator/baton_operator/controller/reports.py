"""The client of a router's `GET /load`."""

import aiohttp
import msgspec

from baton_runtime.load import RouterReport, report_token

TIMEOUT_SECONDS = 3.0


class ReportError(Exception):
    """The router gave no report. That says nothing of its load."""


async def fetch_report(
    http: aiohttp.ClientSession, address: str, secret: str, wait: float = 0
) -> RouterReport:
    """The report of the router at `address`, which is host:port. `secret` is the service's, as text.

    The router keeps its answer back for up to `wait` seconds, and at most a minute, while it holds no
    request. It answers at once while it holds one or is draining, so a loop needs a pause of its own.
    """
    timeout = wait + TIMEOUT_SECONDS
    try:
        async with http.get(
            f"http://{address}/load",
            params={"wait": f"{wait:g}"},
            headers={"Authorization": f"Bearer {report_token(secret)}"},
            timeout=aiohttp.ClientTimeout(timeout, sock_connect=TIMEOUT_SECONDS),
            allow_redirects=False,
        ) as reply:
            body = await reply.read()
    except aiohttp.ClientError as error:
        raise ReportError(f"the router at {address} cannot be reached: {error}") from None
    except TimeoutError:
        raise ReportError(f"the router at {address} did not answer within {timeout:g} s") from None
    if reply.status == 401:
        raise ReportError(f"the router at {address} has another service secret")
    if reply.status != 200:
        raise ReportError(f"the router at {address} answered {reply.status}")
    try:
        return msgspec.json.decode(body, type=RouterReport)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ReportError(f"the router at {address} sent no report: {error}") from None
