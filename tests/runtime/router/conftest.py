"""Real routers in the test's own loop."""

import asyncio
from types import SimpleNamespace

import pytest
import uvicorn

from baton_runtime.protocol.discovery import AddressFolder
from tests.support.processes.router import Service
from tests.support.processes.routers import RouterSet
from tests.support.processes.valkey import ValkeyServer


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    """uvicorn sleeps 0.1 s twice to shut down, and discovery once for a new worker: most of a test's time."""
    hurried = SimpleNamespace(**vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 10)})
    monkeypatch.setattr(uvicorn.server, "asyncio", hurried)
    monkeypatch.setattr(AddressFolder, "interval", AddressFolder.interval / 5)


@pytest.fixture
async def service(tmp_path):
    service = Service(tmp_path)
    yield service
    await service.close()


@pytest.fixture
def valkey(tmp_path):
    server = ValkeyServer(tmp_path)
    yield server
    server.kill()


@pytest.fixture(params=["memory", pytest.param("valkey", marks=pytest.mark.slow)])
async def routers(request, tmp_path):
    routers = RouterSet(tmp_path, request.getfixturevalue("valkey") if request.param == "valkey" else None)
    yield routers
    await routers.close()
