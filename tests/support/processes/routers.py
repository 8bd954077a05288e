"""Several routers of one service in front of scripted workers, in the test's loop or as processes."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import psutil

from baton_runtime.options import SECRET_ENV, STORE_PASSWORD_ENV
from baton_runtime.protocol.discovery import AddressFolder
from baton_runtime.router.peers import PeerSettings
from baton_runtime.router.store.settings import StoreSettings
from tests.support.fakes.worker import SECRET, ScriptedWorker, hold
from tests.support.processes.router import MODEL, Service, until
from tests.support.processes.valkey import PASSWORD, ValkeyServer


class RouterSet:
    """They use `valkey`, or else their memory. Each is a `Service`, and a process has `process` too."""

    def __init__(self, folder: Path, valkey: ValkeyServer | None = None, output: int | None = None) -> None:
        self._output = output  # where processes write their request logs
        self.folder, self.valkey = folder / "workers", valkey
        self.folder.mkdir()
        self._workers = Service(self.folder)
        self._routers: list[Service] = []

    async def add_worker(self, worker: ScriptedWorker | None = None) -> ScriptedWorker:
        """By default, one whose jobs wait for the test."""
        return await self._workers.add(worker or ScriptedWorker(hold))

    async def add(self, *, store=None, **settings) -> Service:
        """`store` has fields of `StoreSettings`."""
        own = {"url": self.valkey.url, "password": PASSWORD, "scope": MODEL} if self.valkey else {}
        listing = self.folder / ".routers"
        peers = PeerSettings(AddressFolder(str(listing)), listing=listing / str(len(self._routers)))
        self._routers.append(router := Service(self.folder))
        await router.start(store=StoreSettings(**own | (store or {})), peers=peers, **settings)
        await self._until_ready(router)
        return router

    async def spawn(self, count: int = 1, *flags: str) -> list[Service]:
        return await asyncio.gather(*(self._spawn(flags) for _ in range(count)))

    async def _spawn(self, flags) -> Service:
        self._routers.append(router := Service(self.folder))
        file = self.folder.with_name(f"router-{len(self._routers)}")
        command = [
            sys.executable,
            "-m",
            "baton_runtime",
            "router",
            f"--served-model-name={MODEL}",
            "--port=0",
        ]
        command += [f"--workers=dir:{self.folder}", f"--address-file={file}", "--exit-with-stdin", *flags]
        command += [f"--response-store={self.valkey.url}"] if self.valkey else []
        environment = {**os.environ, SECRET_ENV: SECRET, STORE_PASSWORD_ENV: PASSWORD}
        router.process = psutil.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=self._output)
        await until(file.exists)
        router.port = int(file.read_text().rpartition(":")[2])
        router.connect()
        await self._until_ready(router)
        return router

    async def _until_ready(self, router: Service) -> None:
        async def is_ready() -> bool:
            return (await router.http.get("/ready")).is_success

        await until(is_ready)

    async def close(self) -> None:
        for router in self._routers:
            if process := getattr(router, "process", None):
                if process.poll() is None:
                    process.kill()
                process.communicate()
        await asyncio.gather(*(router.close() for router in self._routers if hasattr(router, "http")))
        for worker in self._workers.workers:
            await worker.stop()
