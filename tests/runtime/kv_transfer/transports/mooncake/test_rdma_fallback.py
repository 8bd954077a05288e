"""Choosing between RDMA and TCP, with real Mooncake and no card. Where RDMA must work, TCP plays its part."""

import os
import socket

import pytest
import torch
from msgspec.structs import replace

from baton_runtime.kv_transfer.transports.errors import TransferError
from baton_runtime.kv_transfer.transports.mooncake import engines as mooncake_engines
from baton_runtime.kv_transfer.transports.mooncake import transport as mooncake
from baton_runtime.kv_transfer.transports.mooncake.engines import MooncakeEngines, import_engine
from baton_runtime.kv_transfer.transports.mooncake.transport import MooncakeTransport
from baton_runtime.options import ConfigurationError
from baton_runtime.protocol.addresses import join_address
from tests.support.processes.deployment import SECRET, require_mooncake


@pytest.fixture(autouse=True)
def device_node(tmp_path, monkeypatch):
    require_mooncake()
    (tmp_path / "uverbs0").touch()
    monkeypatch.setattr(mooncake, "RDMA_DEVICES", tmp_path)


@pytest.fixture
def working_card(monkeypatch):
    monkeypatch.setattr(MooncakeEngines, "serve_rdma", lambda engines, devices: engines.serve_tcp())


def transport(protocol, host="127.0.0.2"):
    return MooncakeTransport(host, host, SECRET, torch.device("cpu"), protocol, "absent_0")


def protocol_between(prefill, decode, **changes):
    """The one over which the right bytes came."""
    (memory, endpoint), into, asked = prefill.expose(64), decode.allocate(64), []
    read, original = decode.open(replace(endpoint, **changes)), import_engine().transfer_sync_read
    memory.random_()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            import_engine(), "transfer_sync_read", lambda *given: asked.append(given[1]) or original(*given)
        )
        read(0, into)
    assert torch.equal(into, memory)
    return {endpoint.address: "tcp", endpoint.rdma_address: "rdma"}[asked[0]]


def test_auto_uses_tcp_where_the_device_does_not_work(caplog):
    assert protocol_between(transport("auto"), transport("tcp")) == "tcp"
    assert "KV moves over TCP, because Mooncake did not start over rdma" in caplog.text


def test_rdma_names_the_remedy_where_the_device_does_not_work():
    with pytest.raises(ConfigurationError, match=r"did not start over rdma.*active port, or use auto or tcp"):
        transport("rdma")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefill", "decode", "used"),
    [("auto", "auto", "rdma"), ("auto", "tcp", "tcp"), ("tcp", "auto", "tcp"), ("rdma", "auto", "rdma")],
)
def test_each_pair_uses_rdma_only_if_both_have_it(working_card, prefill, decode, used):
    assert protocol_between(transport(prefill), transport(decode)) == used


def test_a_worker_may_go_by_a_host_name(working_card):
    assert protocol_between(transport("auto", "localhost"), transport("auto", "localhost")) == "rdma"


@pytest.mark.parametrize(("prefill", "decode", "strict"), [("rdma", "tcp", "that"), ("tcp", "rdma", "this")])
def test_rdma_never_falls_back_for_a_peer(working_card, prefill, decode, strict):
    with pytest.raises(TransferError, match=f"{strict} worker has --transfer-protocol rdma"):
        protocol_between(transport(prefill), transport(decode))


@pytest.mark.slow
def test_auto_uses_tcp_between_cards_that_do_not_reach_each_other(working_card, caplog):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.2", 0))
        address = join_address(*deaf.getsockname())
        assert protocol_between(transport("auto"), transport("auto"), rdma_address=address) == "tcp"
    assert "so KV from there comes over TCP" in caplog.text


def test_a_small_memlock_means_tcp_or_an_error_that_names_it(working_card, monkeypatch):
    lenient, strict, register = transport("auto"), transport("rdma"), import_engine().register_memory
    limited = [lenient._rdma, strict._rdma]
    monkeypatch.setattr(
        import_engine(),
        "register_memory",
        lambda engine, *span: -1 if engine in limited else register(engine, *span),
    )
    assert protocol_between(lenient, transport("auto")) == "tcp"
    with pytest.raises(ConfigurationError, match="unlimited memlock"):
        strict.allocate(64)


@pytest.mark.parametrize(("module", "setting"), [("nvidia_peermem", "1"), ("nvidia", "0")])
def test_gpu_memory_is_registered_by_dma_buf_unless_peermem_is_loaded(tmp_path, monkeypatch, module, setting):
    (tmp_path / module).mkdir()
    monkeypatch.setattr(mooncake_engines, "KERNEL_MODULES", tmp_path)
    monkeypatch.delenv("WITH_NVIDIA_PEERMEM", raising=False)
    import_engine()
    assert os.environ["WITH_NVIDIA_PEERMEM"] == setting
