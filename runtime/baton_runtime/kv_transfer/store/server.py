"""`python -m baton_runtime store`: Mooncake Store's master and its memory, behind a gate."""

import argparse
import asyncio
import importlib.util
import logging
import socket
import subprocess
import time
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web

from baton_runtime.kv_transfer.store.mooncake_client import StoreAddresses, import_store, start_client
from baton_runtime.kv_transfer.transports.mooncake.binding import bind_to
from baton_runtime.kv_transfer.transports.mooncake.engines import StartError
from baton_runtime.kv_transfer.transports.mooncake.gate import PortGate, loopback_for
from baton_runtime.options import MIN_STORE_BYTES, ConfigurationError, bytes_of
from baton_runtime.parent_death import die_with_parent
from baton_runtime.protocol.addresses import join_address, split_address, write_address_file

log = logging.getLogger(__name__)

START_SECONDS = 30
MASTER_FLAGS = (
    "--default_kv_lease_ttl=5000",  # what was just found or read is not evicted for so many milliseconds
    "--eviction_high_watermark_ratio=0.9",
    "--enable_metric_reporting=false",
    "--metrics_port=0",
    "--minloglevel=2",
    "--rpc_thread_num=4",
)


def run(flags: argparse.Namespace, secret: str) -> int:
    """SIGTERM ends it at once: what it has is only a cache."""
    if (size := bytes_of(flags.size, "--size")) < MIN_STORE_BYTES:
        raise ConfigurationError(f"--size {flags.size} is less than {MIN_STORE_BYTES >> 20}Mi")
    if not flags.advertise_host and flags.host in ("0.0.0.0", "::"):
        raise ConfigurationError(f"--host {flags.host} needs --advertise-host, the address that peers use")
    host = flags.advertise_host or flags.host
    import_store()
    master, inner = _start_master(loopback_for(host))
    gate = None if flags.host == loopback_for(host) else PortGate(host, flags.host, secret)
    _lender, addresses = _lend_memory(host, inner, size, gate)  # it lends for as long as it lives
    log.info("the KV store has %.2f GiB", size / (1 << 30))
    asyncio.run(_serve(flags, host, addresses, master))
    log.error("Mooncake Store's master ended with status %d", master.returncode)
    return 1


def _start_master(loopback: str) -> tuple["subprocess.Popen[bytes]", str]:
    """Returns it, once it listens, with its address."""
    package = importlib.util.find_spec("mooncake")
    assert package and package.origin
    with socket.create_server(
        (loopback, 0), family=socket.AF_INET6 if ":" in loopback else socket.AF_INET
    ) as free:
        port = free.getsockname()[1]
    own = f"--rpc_address={loopback}", f"--rpc_port={port}", f"--metrics_host={loopback}"
    program = Path(package.origin).with_name("mooncake_master")
    master = subprocess.Popen(
        [program, *own, *MASTER_FLAGS], stdin=subprocess.DEVNULL, preexec_fn=die_with_parent
    )
    deadline = time.monotonic() + START_SECONDS
    while master.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection((loopback, port), 1).close()
        except OSError:
            time.sleep(0.02)
        else:
            return master, join_address(loopback, port)
    raise StartError(f"Mooncake Store's master did not start: its status is {master.returncode}")


def _lend_memory(host: str, master: str, size: int, gate: PortGate | None) -> tuple[Any, StoreAddresses]:
    if not gate:
        lender = start_client(host, master, size, 0, lambda theirs, port: bind_to(theirs, host, port))
        return lender, StoreAddresses(master, None)
    lender = start_client(host, master, size, 0, gate.bind)
    gate.open_ports()
    outer = gate.forward(split_address(master)[1])
    return lender, StoreAddresses(join_address(host, outer), join_address(host, gate.port))


async def _serve(
    flags: argparse.Namespace, host: str, addresses: StoreAddresses, master: "subprocess.Popen[bytes]"
) -> None:
    """Until the master has ended. The addresses are no secret, since the gate asks for one."""

    async def answer(request: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(addresses) if request.path == "/store" else b"ok\n")

    application = web.Application()
    application.add_routes([web.get(path, answer) for path in ("/store", "/health", "/ready")])
    await (runner := web.AppRunner(application, access_log=None)).setup()
    try:
        await web.TCPSite(runner, flags.host, flags.port).start()
    except OSError as error:
        raise ConfigurationError(f"cannot listen on {flags.host} port {flags.port}: {error}") from None
    if flags.address_file:
        write_address_file(flags.address_file, host, runner.addresses[0][1])
    await asyncio.to_thread(master.wait)
