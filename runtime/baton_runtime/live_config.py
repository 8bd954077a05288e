"""The settings that a router takes without a restart. The operator or `baton serve` writes them.

A router may be older or newer than the writer, so they evolve only by adding fields with defaults.
"""

import hashlib
import hmac
import json
from collections import Counter
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

DEFAULT_TENANT = "default"  # of `spec.apiKeySecretRef`'s keys, and of everyone where no key is needed
DEFAULT_TPOT_SECONDS = 0.1
MAX_CONFIG_BYTES = 4 << 20

PriorityClass = Literal["interactive", "batch"]
_Whole = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Tenant(Struct, frozen=True):
    name: Annotated[str, Meta(min_length=1)] = DEFAULT_TENANT
    key_digests: tuple[str, ...] = ()  # by `key_digest`. With none, nobody is this tenant.
    weight: Annotated[int, Meta(ge=1, le=2**63 - 1)] = 1
    priority: PriorityClass = "interactive"
    concurrent_requests: _Whole = 0  # over all routers; 0 is no limit
    tokens_per_minute: _Whole = 0  # likewise


class DeclaredAdapter(Struct, frozen=True):
    """A LoRA adapter of `spec.adapters`."""

    name: Annotated[str, Meta(min_length=1)]
    source: Annotated[str, Meta(min_length=1)]  # as workers open it


class LiveConfig(Struct, frozen=True):
    serial: _Whole = 0  # a router never goes back to a lower one
    requires_key: bool = False
    tenants: tuple[Tenant, ...] = ()
    tpot_seconds: Annotated[float, Meta(gt=0)] = DEFAULT_TPOT_SECONDS  # `spec.autoscaling.tpot`
    secret_id: str = ""  # of the secret that keyed the digests. A router with another one ignores the config.
    adapters: tuple[DeclaredAdapter, ...] = ()


def read_config(data: bytes) -> LiveConfig:
    """From JSON. Raises `ValueError`."""
    if len(data) > MAX_CONFIG_BYTES:
        raise ValueError(f"the config is larger than {MAX_CONFIG_BYTES >> 20} MiB")
    try:
        config = msgspec.json.decode(data.decode(json.detect_encoding(data)), type=LiveConfig)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"the config is not valid: {error}") from None
    for kind, named in (("tenants", config.tenants), ("adapters", config.adapters)):
        for name, count in Counter(each.name for each in named).items():
            if count > 1:
                raise ValueError(f"the config has {count} {kind} named {name!r}")
    return config


def secret_id(secret: str) -> str:
    return hmac.digest(secret.encode(), b"secret id", "sha256").hex()[:16]


def key_digest(secret: str, key: bytes) -> str:
    """It is keyed by the service secret, so whoever reads it cannot even test a guess."""
    return hmac.digest(secret.encode(), b"api key\0" + key, "sha256").hex()


def keys_in(text: bytes) -> list[bytes]:
    """One key a line. A byte order mark, blank lines and the blanks around a key are no part of any.

    Among several lines, one that starts with `#` is left out: it may be a comment, which anyone could guess.
    """
    lines = [key for line in text.removeprefix(b"\xef\xbb\xbf").splitlines() if (key := line.strip())]
    return lines if len(lines) == 1 else [line for line in lines if not line.startswith(b"#")]


def config_signature(secret: str, body: bytes) -> str:
    """The bearer token of a `PUT /config` with that body. It opens nothing else.

    It states the body's size and hash and signs those, so a router can check it before it reads the body.
    """
    return _signed(secret, f"{len(body)}.{hashlib.sha256(body).hexdigest()}")


def signed_size(secret: str, token: bytes) -> int | None:
    """Of the body whose `config_signature` that is, or None if it is no body's."""
    claim = token.decode("latin-1").rpartition(".")[0]
    is_signed = hmac.compare_digest(token, _signed(secret, claim).encode())
    return int(claim.partition(".")[0]) if is_signed else None


def _signed(secret: str, claim: str) -> str:
    return claim + "." + hmac.digest(secret.encode(), b"live config\0" + claim.encode(), "sha256").hex()
