"""Download of the images that a request names by URL, from the allowed hosts only."""

import asyncio
import re
from collections.abc import Callable, Iterable
from contextlib import suppress

import aiohttp
from yarl import URL

from baton_runtime.api.bodies import ImageInput
from baton_runtime.api.errors import ApiError, invalid
from baton_runtime.api.images.files import MAX_FILE_BYTES, check_image_count, is_data_url, too_large
from baton_runtime.options import HOST_PATTERN, ConfigurationError

FETCH_SECONDS = 10  # for all of a request's images
MAX_FETCHED_BYTES = 32 << 20  # likewise
MAX_REDIRECTS = 3
MAX_URL_CHARACTERS = 8192
REDIRECTS = (301, 302, 303, 307, 308)
HEADERS = {"Accept": "image/png, image/jpeg, image/webp", "Accept-Encoding": "identity"}
_ESCAPED = re.compile(r"([-\w.~:/?#\[\]@!$&'()*+,;=]|%[0-9A-Fa-f]{2})*", re.ASCII)


class ImageFetcher:
    """A host is `NAME`, for the scheme's own port, or `NAME:PORT`. The URL checked is the one used."""

    def __init__(self, hosts: Iterable[str]) -> None:
        self._allowed = set(map(_parse_host, hosts))

    async def fetch(self, image_inputs: list[ImageInput], hold: Callable[[int], None]) -> dict[str, bytes]:
        """The files by their URL. `hold` is told how many bytes have come so far."""
        param = image_inputs[0].param.partition("[")[0]
        check_image_count(len(image_inputs), param)
        remote = {
            image_input.url: image_input.param
            for image_input in image_inputs
            if not is_data_url(image_input.url)
        }
        if not remote:
            return {}
        urls = {text: self._checked(text, None, where) for text, where in remote.items()}
        total = 0

        def count(size: int) -> None:
            nonlocal total
            if (total := total + size) > MAX_FETCHED_BYTES:
                message = f"the images that `{param}` names have more than {MAX_FETCHED_BYTES >> 20} MiB"
                raise invalid(param, message, "image_too_large")
            hold(total)

        timeout, jar = aiohttp.ClientTimeout(), aiohttp.DummyCookieJar()
        deadline = asyncio.get_running_loop().time() + FETCH_SECONDS
        async with aiohttp.ClientSession(
            headers=HEADERS, timeout=timeout, cookie_jar=jar, auto_decompress=False
        ) as http:
            tasks = [
                asyncio.create_task(self._get(http, url, remote[text], deadline, count))
                for text, url in urls.items()
            ]
            try:
                return dict(zip(urls, await asyncio.gather(*tasks), strict=True))
            finally:
                for task in tasks:
                    task.cancel()

    async def _get(
        self, http: aiohttp.ClientSession, url: URL, param: str, deadline: float, count: Callable[[int], None]
    ) -> bytes:
        try:
            async with asyncio.timeout_at(deadline):
                for _ in range(MAX_REDIRECTS + 1):
                    async with http.get(url, allow_redirects=False) as reply:
                        if reply.status not in REDIRECTS or "Location" not in reply.headers:
                            return await _read(reply, param, count)
                        url = self._checked(reply.headers["Location"], url, param)
        except TimeoutError:
            raise _failed(param, f"it took more than {FETCH_SECONDS:g} s") from None
        except aiohttp.ClientSSLError:
            raise _failed(param, "no trusted TLS connection could be made") from None
        except aiohttp.ClientConnectorError:
            raise _failed(param, "its host was not found, or took no connection") from None
        except (aiohttp.ClientError, OSError, ValueError):  # their text can name inner addresses
            raise _failed(param, "the connection broke, or its host's answer was not valid HTTP") from None
        raise _failed(param, f"it redirects more than {MAX_REDIRECTS} times")

    def _checked(self, text: str, referrer: URL | None, param: str) -> URL:
        with suppress(ValueError):
            if len(text) <= MAX_URL_CHARACTERS:
                url = referrer.join(_parse_url(text)) if referrer else _parse_url(text)
                ports = {url.port, None} if url.is_default_port() else {url.port}
                listed = any((url.raw_host, port) in self._allowed for port in ports)
                if listed and url.scheme in ("http", "https"):
                    return url
        fault = "redirects to a URL that is not" if referrer else "is neither a data URL nor"
        message = f"`{param}` {fault} an HTTP URL of a host in this service's allowedImageHosts"
        raise invalid(param, message, "image_url_not_allowed")


async def _read(reply: aiohttp.ClientResponse, param: str, count: Callable[[int], None]) -> bytes:
    if reply.status != 200:
        raise _failed(param, f"its host answered {reply.status}")
    if (reply.content_length or 0) > MAX_FILE_BYTES:
        raise too_large(param)
    file = bytearray()
    async for part in reply.content.iter_any():
        file += part
        count(len(part))
        if len(file) > MAX_FILE_BYTES:
            raise too_large(param)
    return bytes(file)


def _failed(param: str, cause: str) -> ApiError:
    return invalid(param, f"`{param}` could not be fetched: {cause}", "image_fetch_failed")


def _parse_url(text: str) -> URL:
    """A signature covers the path and query as they are written, and yarl would respell their escapes."""
    url = URL(text)
    if not _ESCAPED.fullmatch(text):
        return url
    given = URL(text, encoded=True)
    return URL.build(
        scheme=url.scheme,
        authority=url.raw_authority,
        path=given.raw_path,
        query_string=given.raw_query_string,
        encoded=True,
    )


def _parse_host(text: str) -> tuple[str | None, int | None]:
    with suppress(ValueError):
        if re.fullmatch(HOST_PATTERN, text):
            url = URL(f"//{text}")
            return url.raw_host, url.explicit_port
    raise ConfigurationError(f"--allowed-image-host {text!r} is neither NAME nor NAME:PORT")
