"""The live config that a spec and its keys give, and its serial."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from baton_operator.api.spec import Spec, seconds
from baton_operator.tenants.keys import TenantKeys
from baton_runtime.live_config import DeclaredAdapter, LiveConfig, Tenant, key_digest, secret_id


def declared_adapters(spec: Spec, locate: Callable[[str], str]) -> tuple[DeclaredAdapter, ...]:
    """`locate` gives a source as the workers will open it."""
    return tuple(DeclaredAdapter(adapter.name, locate(adapter.source)) for adapter in spec.adapters)


def build_config(
    spec: Spec, keys: TenantKeys, secret: str, adapters: tuple[DeclaredAdapter, ...] = ()
) -> LiveConfig:
    """For the routers that have the service secret `secret`. Its serial is 0."""
    tenants = (
        Tenant(
            tenant.name,
            tuple(sorted(key_digest(secret, key) for key in keys.keys.get(tenant.name, ()))),
            tenant.weight,
            tenant.priority,
            tenant.limits.concurrent_requests or 0,
            tenant.limits.tokens_per_minute or 0,
        )
        for tenant in spec.all_tenants
    )
    tpot = seconds(spec.autoscaling.tpot)
    return LiveConfig(0, spec.requires_key, tuple(tenants), tpot, secret_id(secret), adapters)


def keyless_config(spec: Spec, adapters: tuple[DeclaredAdapter, ...]) -> LiveConfig:
    """With no digests, so it suits any service secret."""
    return replace(build_config(spec, TenantKeys({}, {}), "", adapters), secret_id="")


def with_serial(config: LiveConfig, last: LiveConfig | None, reported: int = 0) -> LiveConfig:
    """It keeps the last serial if nothing has changed, and no router has `reported` a higher one.

    A new serial is at least the time in milliseconds, so it rises even if the last one has been lost.
    """
    if last and last.serial >= reported and replace(config, serial=last.serial) == last:
        return last
    highest = max(last.serial if last else 0, reported)
    return replace(config, serial=max(highest + 1, time.time_ns() // 1_000_000))
