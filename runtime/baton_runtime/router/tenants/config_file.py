"""The file of `--live-config`, which a router reads when it starts and whenever it changes."""

import asyncio
import logging
from pathlib import Path

from baton_runtime.file_stamp import file_stamp
from baton_runtime.live_config import MAX_CONFIG_BYTES, LiveConfig, read_config
from baton_runtime.options import ConfigurationError
from baton_runtime.router.tenants.directory import TenantDirectory

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0


class ConfigFile:
    """It must be valid at the start, or the router could not know that it needs keys."""

    def __init__(self, path: Path, directory: TenantDirectory) -> None:
        self._path, self._directory = path, directory
        self._stamp = file_stamp(path)
        directory.is_waiting = True
        directory.apply(self._read())

    async def run(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if (stamp := file_stamp(self._path)) != self._stamp:
                self._stamp = stamp
                try:
                    self._directory.apply(self._read())
                except ConfigurationError as error:
                    log.warning("%s; config %d stays in force", error, self._directory.config.serial)

    def _read(self) -> LiveConfig:
        try:
            with self._path.open("rb") as file:
                return read_config(file.read(MAX_CONFIG_BYTES + 1))
        except (OSError, ValueError) as error:
            raise ConfigurationError(f"--live-config {self._path}: {error}") from None
