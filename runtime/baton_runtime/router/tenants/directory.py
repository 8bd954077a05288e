"""The live config in force, and the tenant that each API key belongs to."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from baton_runtime.api.errors import unauthorized, unavailable
from baton_runtime.live_config import DEFAULT_TENANT, LiveConfig, Tenant, key_digest, keys_in, secret_id

log = logging.getLogger(__name__)

_NO_KEY = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"


class Caller(NamedTuple):
    tenant: Tenant
    key: bytes  # the one that let it in; empty if none was needed


class TenantDirectory:
    """`api_key` has keys of the default tenant that hold whatever the config says."""

    def __init__(self, secret: str, api_key: str = "") -> None:
        self.config = LiveConfig()
        self.is_waiting = False  # for its first config, so it cannot tell a good key from a bad one
        self.on_change: list[Callable[[], None]] = []
        self._secret = secret
        self._fixed_digests = tuple(key_digest(secret, key) for key in keys_in(os.fsencode(api_key)))
        self._index()

    def apply(self, config: LiveConfig) -> None:
        """Unless it is older, or made for another secret. Requests under way keep the tenant they have."""
        if config.secret_id not in ("", secret_id(self._secret)):
            log.warning("ignoring live config %d: it is for another service secret", config.serial)
        elif self.is_waiting or (config.serial >= self.config.serial and config != self.config):
            self.config, self.is_waiting = config, False
            self._index()
            log.info("live config %d is in force, with %d tenants", config.serial, len(config.tenants))
            for listener in self.on_change:
                listener()

    def identify(self, keys: Sequence[bytes]) -> Caller:
        """Raises the refusal. A digest is keyed, so the time that its lookup takes tells nothing of a key."""
        self.require_config()
        for key in keys if self._by_digest else ():
            if tenant := self._by_digest.get(key_digest(self._secret, key)):
                return Caller(tenant, key)
        if self._requires_key:
            raise unauthorized(_NO_KEY)
        return Caller(self.tenants[DEFAULT_TENANT], b"")

    def require_config(self) -> None:
        if self.is_waiting:
            raise unavailable("this router has no keys for the present service secret yet", "no_config")

    def _index(self) -> None:
        self._requires_key = self.config.requires_key or bool(self._fixed_digests)
        self.tenants = {tenant.name: tenant for tenant in self.config.tenants}
        if self._fixed_digests or not self._requires_key:
            default = self.tenants.get(DEFAULT_TENANT, Tenant())
            digests = tuple({*default.key_digests, *self._fixed_digests})
            self.tenants[DEFAULT_TENANT] = replace(default, key_digests=digests)
        self._by_digest: dict[str, Tenant | None] = {}
        for tenant in self.tenants.values():
            for digest in set(tenant.key_digests):  # a key of two tenants is neither's
                self._by_digest[digest] = None if digest in self._by_digest else tenant
