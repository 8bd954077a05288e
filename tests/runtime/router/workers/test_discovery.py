"""Finding workers and keeping connections to them."""

import asyncio
import gc
import socket
import weakref

import pytest

from baton_runtime.options import ConfigurationError
from baton_runtime.protocol.discovery import DnsName, parse_source
from baton_runtime.router.workers import registry
from tests.support.fakes.worker import ScriptedWorker, word_files
from tests.support.processes.router import until, words

pytestmark = pytest.mark.anyio


async def test_a_connected_worker_is_kept_when_it_is_no_longer_a_candidate(service):
    await service.start(worker := ScriptedWorker())
    await service.sees(worker, ready=True)
    (service.folder / str(worker.port)).unlink()
    await service.add(ScriptedWorker(role="prefill"))  # so the folder has been read again
    assert await service.text() == words(11, 8)


async def test_a_cut_connection_is_made_again(service):
    await service.start(worker := ScriptedWorker())
    for _ in range(3):
        (connection,) = await until(
            lambda: [connection for connection in worker.connections if not connection.closed]
        )
        connection.close("cut by the test")
    await until(lambda: [connection for connection in worker.connections if not connection.closed])
    await service.sees(worker, ready=True)
    assert await service.text() == words(11, 8)


async def test_a_worker_with_two_addresses_is_one_worker(service):
    service.workers.append(worker := await ScriptedWorker().start())
    (service.folder / "again").write_text(f"localhost:{worker.port}")
    (service.folder / "junk").write_bytes(b"\xff no address")
    await service.start(sources=[parse_source(worker.address), parse_source(f"dir:{service.folder}")])
    assert len((await service.http.get("/workers")).json()) == len(worker.connections) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"secret": "another"}, "another service secret"), ({"files": word_files(tokenizer="{")}, "tokenizer")],
)
async def test_a_worker_that_cannot_be_used_is_named_in_the_log_and_clients_hear_the_cause(
    service, caplog, options, cause
):
    await service.start(worker := ScriptedWorker(**options), unusable=1)
    message = (await service.post()).json()["error"]["message"]
    assert cause in message and "127.0.0.1" not in message
    assert worker.address in caplog.text


async def test_a_tokenizer_is_loaded_once_and_dropped_with_its_last_worker(service, monkeypatch):
    loaded, load = [], registry.ModelFrontend

    def recorded(*args):
        loaded.append(weakref.ref(model := load(*args)))
        return model

    monkeypatch.setattr(registry, "ModelFrontend", recorded)
    await service.start(*(workers := [ScriptedWorker() for _ in range(3)]))
    await service.text()
    assert len(loaded) == 1
    gc.disable()
    try:
        for worker in workers:
            await worker.stop()
            await service.sees(worker)
        await until(lambda: loaded[0]() is None)
    finally:
        gc.enable()


def test_a_name_keeps_its_last_addresses_while_dns_fails_but_not_once_it_has_none():
    answers = [["127.0.0.2", "127.0.0.3"], socket.EAI_AGAIN, ["127.0.0.3"], socket.EAI_NONAME]

    async def resolve(host, port, **_):
        if not isinstance(hosts := answers.pop(0), list):
            raise socket.gaierror(hosts, "as scripted")
        return [(0, 0, 0, "", (host, port)) for host in hosts]

    async def four_looks():
        asyncio.get_running_loop().getaddrinfo = resolve
        name = DnsName("workers.test:7")
        return [sorted(await name.candidates()) for _ in range(4)]

    both = ["127.0.0.2:7", "127.0.0.3:7"]
    assert asyncio.run(four_looks()) == [both, both, ["127.0.0.3:7"], []]


@pytest.mark.parametrize("text", ["dns:name", "8000", "host:0", "host:port", "a..b:80"])
def test_a_malformed_source_is_refused_by_name(text):
    with pytest.raises(ConfigurationError, match=text):
        parse_source(text)
