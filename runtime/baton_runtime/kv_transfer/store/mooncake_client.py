"""Starting a client of Mooncake Store. The store's server has one too, which lends its memory."""

import os
from typing import Any

from msgspec import Struct

from baton_runtime.kv_transfer.transports.mooncake.binding import Bind, binding_with
from baton_runtime.kv_transfer.transports.mooncake.engines import SETTINGS, StartError
from baton_runtime.options import ConfigurationError

STORE_SETTINGS = SETTINGS | {
    "MC_STORE_CLIENT_SETUP_RETRIES": "3",
    "MC_STORE_CLIENT_METRIC": "0",
    "MC_STORE_MEMCPY": "0",  # which is right only for memory in the client's own process
    "MC_YLT_LOG_LEVEL": "critical",
    "MC_LOG_LEVEL": "ERROR",
    "GLOG_minloglevel": "2",
}


class StoreAddresses(Struct, frozen=True):
    """The answer to `GET /store`."""

    master: str
    gate: str | None  # None if it listens on loopback


def import_store() -> Any:
    """Mooncake takes its settings from the environment, so only a process of its own calls this."""
    for name, value in STORE_SETTINGS.items():
        os.environ.setdefault(name, value)
    os.environ.update(MC_FORCE_TCP="1", CUDA_VISIBLE_DEVICES="")
    try:
        from mooncake.store import MooncakeDistributedStore
    except ImportError as error:
        raise ConfigurationError(
            f"the KV store needs Mooncake, which cannot be imported ({error}). It comes with the `cpu` or "
            "`cuda` extra of baton-serving"
        ) from None
    return MooncakeDistributedStore


def start_client(host: str, master: str, lent_bytes: int, buffer_bytes: int, bind: Bind) -> Any:
    """`host` is where peers would reach its memory."""
    if ":" in host:
        os.environ["MC_USE_IPV6"] = "1"
    client = import_store()()
    with binding_with(bind):
        status = client.setup(host, "P2PHANDSHAKE", lent_bytes, buffer_bytes, "tcp", "", master)
    if status:
        raise StartError(f"Mooncake Store's client did not start: status {status}")
    return client
