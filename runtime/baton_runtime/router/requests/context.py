"""A request's identity, which the handler, admission, routing and generation pass along."""

from hashlib import sha256
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from baton_runtime.live_config import DEFAULT_TENANT, DEFAULT_TPOT_SECONDS, Tenant
from baton_runtime.protocol.messages import FairShare, WorkerFeature
from baton_runtime.router.tenants.allowance import UNLIMITED, Allowance


class CacheKey(NamedTuple):
    """Requests share cached KV only if these are equal."""

    adapter: str | None = None  # a LoRA adapter's name; None for the base model
    salt: bytes = b""  # a digest of the request's `cache_salt` and its tenant


class CanarySide(NamedTuple):
    """The side of a rollout that a request's conversation is on."""

    canary: tuple[str, ...]  # the new side's revisions
    is_canary: bool

    def has(self, revision: str) -> bool:
        """Both sides have a role that is not changing."""
        if revision in self.canary:
            return self.is_canary
        role = revision.partition("-")[0]
        return not self.is_canary or not any(name.startswith(role) for name in self.canary)


class RequestContext(Struct, frozen=True):
    """The middleware makes it from the headers. The handler derives one with what the body adds."""

    id: str  # the client's `X-Request-Id`, or a generated one
    tenant: Tenant = Tenant()
    client: int = 0  # as in `FairShare`
    priority: int = 0  # likewise
    group: int = 0  # likewise
    tpot_seconds: float = DEFAULT_TPOT_SECONDS
    cache_key: CacheKey = CacheKey()
    worker_features: tuple[WorkerFeature, ...] = ()  # only workers that have these may serve it
    allowance: Allowance = UNLIMITED
    side: CanarySide | None = None  # None unless a canary has a share
    routing_key: bytes = b""  # its `prompt_cache_key` within its scope; empty without one

    @property
    def share(self) -> FairShare:
        tenant = self.tenant
        is_batch = tenant.priority == "batch"
        return FairShare(tenant.name, tenant.weight, is_batch, self.client, self.priority, self.group)

    @property
    def scope(self) -> bytes:
        """Requests may learn something of each other's prompts only if this is equal."""
        return b"%s\xfe%s" % (self.tenant.name.encode(), self.cache_key.salt)

    def for_body(
        self, adapter: str | None, salt: bytes | None, features: tuple[WorkerFeature, ...]
    ) -> "RequestContext":
        """`salt` is the digest of the client's salts, or None for a request that no worker computes.

        Salts are UTF-8, which never has the byte 0xFE. So no client's salt gives a tenant's digest.
        """
        if salt is not None and (name := self.tenant.name) != DEFAULT_TENANT:
            salt = sha256(b"\xfe%s\xfe%s" % (name.encode(), salt)).digest()
            features = features if "cache_salt" in features else (*features, "cache_salt")
        return replace(self, cache_key=CacheKey(adapter, salt or b""), worker_features=features)
