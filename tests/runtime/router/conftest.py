"""A real router in the test's own loop."""

import pytest

from tests.support.processes.router import Service


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture
async def service(tmp_path):
    service = Service(tmp_path)
    yield service
    await service.close()
