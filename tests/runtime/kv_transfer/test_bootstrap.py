"""A worker's HTTP port."""

import asyncio
import socket

import httpx
import pytest

from baton_runtime.kv_transfer.bootstrap import (
    BootstrapError,
    BootstrapServer,
    IncompatiblePeer,
    fetch_tokenizer,
    look_up,
)


def with_a_loading_worker(check):
    async def run():
        server = BootstrapServer("right", lambda: None, lambda: "loading")
        try:
            await check(f"127.0.0.1:{await server.start('127.0.0.1', 0)}")
        finally:
            await server.stop()

    asyncio.run(run())


def test_only_the_probes_answer_without_the_service_secret():
    async def check(address):
        with pytest.raises(IncompatiblePeer, match=f"{address} has another service secret"):
            await look_up(address, "wrong", 30)
        with pytest.raises(IncompatiblePeer, match="another service secret"):
            await fetch_tokenizer(address, "wrong", "fingerprint", 30)
        with pytest.raises(BootstrapError, match="the model is loading"):
            await look_up(address, "right", 30)
        async with httpx.AsyncClient(base_url=f"http://{address}", trust_env=False) as http:
            statuses = [(await http.get(path)).status_code for path in ("/health", "/ready", "/bootstrap")]
            assert statuses == [200, 503, 401]
            # The secret itself never crosses the network, so it is no credential here either.
            for value in (b"Bearer right", b"Bearer \xff\xfe"):
                assert (await http.get("/tokenizer", headers={"Authorization": value})).status_code == 401

    with_a_loading_worker(check)


def test_it_survives_what_is_not_http():
    async def check(address):
        for junk in (b"\x00\xff" * 500, b"GET /bootstrap HTTP/9\r\n\r\n", b"GET /" + b"a" * 20_000):
            reader, writer = await asyncio.open_connection(*address.split(":"))
            writer.write(junk)
            assert b" 400 " in await reader.readline()
            writer.close()
        with pytest.raises(BootstrapError, match="the model is loading"):
            await look_up(address, "right", 30)

    with_a_loading_worker(check)


def test_a_peer_that_accepts_and_never_answers_is_named_with_the_timeout():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"127.0.0.1:{mute.getsockname()[1]}"
        with pytest.raises(BootstrapError, match=f"{address} did not answer within 0.2 s"):
            asyncio.run(look_up(address, "right", 0.2))
