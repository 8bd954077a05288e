"""An adapter's files on a claim, read from a mount or from a real file server."""

import asyncio
import gc
import socket
import threading

import httpx
import pytest
from aiohttp.test_utils import TestServer

from baton_runtime import claims
from baton_runtime.checkpoint.claim_server import application
from baton_runtime.checkpoint.files import ADAPTER_CONFIG, Checkpoint
from baton_runtime.claims import files_token
from baton_runtime.load import report_token
from baton_runtime.options import SECRET_ENV, ModelDownloadFailed, ModelNotFound, UnsupportedModel

FOLDER, WEIGHTS = "team a/100% é@v1#?", bytes(range(256)) * 4096


class Files(Checkpoint):
    CONFIG, WEIGHTS = ADAPTER_CONFIG, ("adapter_model.safetensors", "adapter_model.bin")


@pytest.fixture(scope="module")
def claim(tmp_path_factory):
    claim = tmp_path_factory.mktemp("claims") / "tuned"
    for folder in (claim / FOLDER, claim / "empty"):
        folder.mkdir(parents=True)
        (folder / ADAPTER_CONFIG).write_text('{"r": 4}')
    (claim / "blob").write_bytes(WEIGHTS)
    (claim / FOLDER / "adapter_model.bin").symlink_to("../../blob")  # as in a Hub cache
    (claim.parent / "private").write_text("outside")
    (claim / "link").symlink_to(claim.parent / "private")
    return claim


@pytest.fixture(scope="module")
def server(claim):
    loop, server = asyncio.new_event_loop(), TestServer(application(str(claim), "secret"))
    loop.run_until_complete(server.start_server())
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield f"127.0.0.1:{server.port}"
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(server.close())
    loop.close()


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv(SECRET_ENV, "secret")


@pytest.mark.parametrize("path", [FOLDER, f"/{FOLDER}/", f"empty/../{FOLDER}"])
def test_files_are_copied_and_go_with_their_reader(server, path):
    files = Files.from_source(f"pvc://tuned@{server}/{path}")
    [weights] = files.weight_files()
    assert (files.config, weights.read_bytes()) == ({"r": 4}, WEIGHTS)
    del files
    gc.collect()
    assert not weights.parent.exists()


def test_a_mounted_claim_needs_no_server(claim, monkeypatch):
    monkeypatch.setattr(claims, "CLAIMS_FOLDER", str(claim.parent))
    files = Files.from_source(f"pvc://tuned@127.0.0.1:1/{FOLDER}")
    assert files.weight_files() == [claim / FOLDER / "adapter_model.bin"]
    with pytest.raises(ModelNotFound, match="'pvc://tuned/typo' was not found"):
        Files.from_source("pvc://tuned@127.0.0.1:1/typo")


def test_a_failure_names_the_source_as_it_was_written(server, monkeypatch):
    with pytest.raises(ModelNotFound, match="'pvc://tuned/typo' has no adapter_config"):
        Files.from_source(f"pvc://tuned@{server}/typo")
    with pytest.raises(UnsupportedModel, match="'pvc://tuned/empty' has neither"):
        Files.from_source(f"pvc://tuned@{server}/empty").weight_files()
    with pytest.raises(ModelNotFound, match="exists only in a cluster"):
        Files.from_source("pvc://tuned/empty")
    monkeypatch.setenv(SECRET_ENV, "earlier")
    with pytest.raises(ModelDownloadFailed, match=r"'pvc://tuned/empty' .* another service secret"):
        Files.from_source(f"pvc://tuned@{server}/empty")


def test_a_download_that_is_cut_short_fails():
    def answer():
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{}")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=answer)).start()
        with pytest.raises(ModelDownloadFailed, match="7 more expected"):
            Files.from_source(f"pvc://tuned@127.0.0.1:{listener.getsockname()[1]}/sql")
        thread.join()


def test_the_server_gives_only_the_claims_files_and_only_for_its_token(server):
    def status(path, token=files_token("secret"), method="GET"):  # noqa: B008
        return http.request(method, path, headers={"Authorization": f"Bearer {token}"}).status_code

    with httpx.Client(base_url=f"http://{server}", verify=False, trust_env=False) as http:
        assert (status("/files/blob"), status("/ready", "none")) == (200, 200)
        assert {status("/files/blob", token) for token in ("none", "secret", report_token("secret"))} == {401}
        assert {status(f"/files/{path}") for path in ("link", "%2e%2e/private", "empty")} <= {403, 404}
        assert status("/files/blob", method="PUT") == 405
