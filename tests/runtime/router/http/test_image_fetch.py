"""A real router that fetches images from servers on loopback, in front of a scripted worker."""

import asyncio
import re
import threading
from unittest import mock
from urllib.parse import quote

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from baton_operator.cli.main import build_parser, spec_to_serve
from baton_operator.manifests.commands import router_arguments
from baton_runtime import __main__ as runtime
from baton_runtime.api.bodies import ImageInput
from baton_runtime.api.errors import ApiError
from baton_runtime.api.images import files
from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.checkpoint.tokenizer_files import read_tokenizer_files
from baton_runtime.options import HOST_PATTERN, ConfigurationError, EngineOptions
from baton_runtime.router.http import image_fetch
from baton_runtime.router.http.image_fetch import ImageFetcher
from tests.support.fakes.worker import ScriptedWorker, count_on, hold
from tests.support.models.vision import ask, data_url, file_of, noise, planned
from tests.support.processes.router import until

pytestmark = pytest.mark.anyio

FILE = file_of(noise(84, 56))


class Host:
    def __init__(self):
        self.asked, self.targets = [], []
        app = web.Application()
        app.router.add_get("/{name}", self._answer)
        self.server = TestServer(app, host="127.0.0.1")

    @property
    def name(self):
        return f"127.0.0.1:{self.server.port}"

    async def _answer(self, request):
        self.asked.append(name := request.match_info["name"])
        self.targets.append(request.raw_path)
        if name in ("away", "circle"):
            return web.Response(status=302, headers={"Location": request.query.get("to", "circle")})
        if name in ("endless", "silent"):
            await (reply := web.StreamResponse()).prepare(request)
            while True:
                await (reply.write(bytes(1 << 20)) if name == "endless" else asyncio.sleep(60))
        return web.Response(body=FILE) if name == "a.png" else web.Response(status=404)


@pytest.fixture
async def hosts():
    """The router may ask the first."""
    allowed, other = Host(), Host()
    async with allowed.server, other.server:
        yield allowed, other


@pytest.fixture
async def worker(service, vision_model, hosts):
    worker = ScriptedWorker(
        files=read_tokenizer_files(Checkpoint(vision_model("Qwen2VL"), None), EngineOptions())
    )
    await service.start(worker, fetcher=ImageFetcher([hosts[0].name]))
    await service.sees(worker, ready=True)
    return worker


@pytest.fixture
def show(service, worker):
    def post(*urls):
        content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 2}
        return asyncio.create_task(service.http.post("/v1/chat/completions", json=body))

    return post


async def assert_refused(reply, code, cause=""):
    reply = await reply
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (400, code) and cause in error["message"], error


async def test_an_allowed_host_is_asked_once_for_each_url(show, worker, hosts, vision_model):
    base = f"http://{hosts[0].name}"
    reply = await show(f"{base}/a.png", data_url(FILE), f"{base}/away?to=/a.png", f"{base}/a.png")
    assert reply.status_code == 200, reply.text
    assert worker.jobs[0].request.images == planned(vision_model("Qwen2VL"), ask(*[FILE] * 4)).images
    assert sorted(hosts[0].asked) == ["a.png", "a.png", "away"]


async def test_a_signed_url_reaches_its_host_as_it_was_written(show, hosts):
    base, signed = f"http://{hosts[0].name}", "/a%2Epng?key=K%2F1&until=12%3a00&sum=%7E%2B"
    for url in (base + signed, f"{base}/away?to={quote(signed, safe='')}"):
        assert (await show(url)).status_code == 200
        assert hosts[0].targets[-1] == signed
    assert (await show(f"{base}/a.png?name=é")).status_code == 200
    assert hosts[0].targets[-1] == "/a.png?name=%C3%A9"


async def test_no_other_host_is_asked_even_by_a_redirect(show, hosts):
    allowed, other = hosts
    for url in (
        f"http://{other.name}/a.png",
        f"http://localhost:{allowed.server.port}/a.png",
        f"http://{allowed.name}@{other.name}/a.png",
        f"ftp://{allowed.name}/a.png",
        "http://[",
        "a.png",
    ):
        await assert_refused(show(url), "image_url_not_allowed")
    assert not allowed.asked
    for target in (f"http://{other.name}/a.png", f"//{other.name}/a.png", "file:///a.png"):
        await assert_refused(
            show(f"http://{allowed.name}/away?to={target}"), "image_url_not_allowed", "redirects"
        )
    assert not other.asked


async def test_a_host_without_a_port_allows_no_other_port(hosts):
    with pytest.raises(ApiError, match="allowedImageHosts"):
        await ImageFetcher(["127.0.0.1"]).fetch(
            [ImageInput(f"http://{hosts[0].name}/a.png", False, "m[0]")], print
        )
    assert not hosts[0].asked


async def test_a_host_that_fails_gives_a_400(show, hosts, monkeypatch):
    base = f"http://{hosts[0].name}"
    await assert_refused(show(f"{base}/missing"), "image_fetch_failed", "404")
    await assert_refused(show(f"{base}/circle"), "image_fetch_failed", "more than 3 times")
    await assert_refused(show(f"{base}/endless"), "image_too_large", "10 MiB")
    monkeypatch.setattr(image_fetch, "MAX_FETCHED_BYTES", len(FILE))
    await assert_refused(show(f"{base}/a.png?1", f"{base}/a.png?2"), "image_too_large", "`messages`")
    monkeypatch.setattr(image_fetch, "FETCH_SECONDS", 0.1)
    await assert_refused(show(f"{base}/silent"), "image_fetch_failed", "0.1 s")
    await hosts[0].server.close()
    monkeypatch.undo()
    await assert_refused(show(f"{base}/a.png"), "image_fetch_failed", "connection")


async def test_others_are_answered_while_images_are_fetched_and_decoded(service, show, hosts):
    decode, decoding, go_on = files.decode, threading.Semaphore(0), threading.Event()

    def slowly(*arguments):
        decoding.release()
        go_on.wait(30)
        return decode(*arguments)

    with mock.patch.object(files, "decode", slowly):
        fetched, decoded = show(f"http://{hosts[0].name}/silent"), [show(data_url(FILE)) for _ in range(5)]
        await until(lambda: hosts[0].asked and decoding.acquire(blocking=False))
        assert await service.text(prompt="t10 " * 1000, max_tokens=2) == "t11 t12"
        assert not any(reply.done() for reply in decoded)
        go_on.set()
        assert {reply.status_code for reply in await asyncio.gather(*decoded)} == {200}
    fetched.cancel()


async def test_a_request_holds_its_pixels_until_it_ends(service, show, worker, hosts):
    budget, url, pixels = service.router.budget, f"http://{hosts[0].name}/a.png", 84 * 56 * 3
    worker.script, replies = hold, [show(url)]
    await until(lambda: worker.jobs)
    one = budget.held
    replies.append(show(url, url))
    await until(lambda: len(worker.jobs) == 2)
    assert budget.held - 2 * one > 2 * pixels  # and as many again on their way to the worker
    budget.size = budget.held
    assert (await show(url)).status_code == 429
    worker.script = count_on
    for job in worker.jobs:
        job.emit(2)
    assert [(await reply).status_code for reply in replies] + [(await show(url)).status_code] == [200] * 3


async def test_choices_take_their_images_to_a_worker_one_at_a_time(service, worker):
    worker.script, body = hold, {"messages": ask(FILE), "max_tokens": 2, "n": 4}
    reply = asyncio.create_task(service.http.post("/v1/chat/completions", json=body))
    for count in range(1, 5):
        await until(lambda: len(worker.jobs) >= count)  # noqa: B023
        await service.sees(worker, ready=True)
        assert len(worker.jobs) == count
        worker.jobs[-1].emit()
    for job in worker.jobs:
        job.emit()
    assert (await reply).status_code == 200


@pytest.mark.parametrize(("port", "exists"), [(443, True), (59999, True), (65535, True), (65536, False)])
def test_an_allowed_host_needs_a_port_that_exists(port, exists):
    assert bool(re.fullmatch(HOST_PATTERN, f"images.example:{port}")) == exists


def test_the_allowed_hosts_reach_the_router():
    names = ["images.example", "[::1]:9000"]
    spec = spec_to_serve(
        build_parser().parse_args(["serve", "a/b", *(f"--allowed-image-host={n}" for n in names)])
    )
    assert runtime.build_parser().parse_args(router_arguments(spec, "dir:x")).allowed_image_host == names
    ImageFetcher(names)
    for bad in ("https://images.example", "*.example", "images.example:99999"):
        with pytest.raises(ConfigurationError, match="neither NAME nor NAME:PORT"):
            ImageFetcher([bad])
