"""Whether some workers are deterministic together, and the `system_fingerprint` of their replies."""

from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple, Protocol, Self

OF_EARLIER_RELEASE = "a worker is of a release without it"
WORKERS_DIFFER = "the workers differ in their weights, GPU model, parallel layout or release"


class WorkerNumerics(Protocol):
    @property
    def numerics(self) -> str:
        """A hash of all that decides its bits."""

    @property
    def nondeterminism(self) -> str:
        """Why they also depend on the batch. Empty if they do not."""


class Determinism(NamedTuple):
    """Of workers that may each compute a part of one request."""

    numerics: str
    why_not: str  # empty if it holds

    @classmethod
    def of(cls, workers: Iterable[WorkerNumerics]) -> Self:
        kinds = sorted({(worker.numerics, worker.nondeterminism) for worker in workers})
        reasons = sorted(reason for _, reason in kinds if reason)
        why_not = reasons[0] if reasons else WORKERS_DIFFER if len(kinds) > 1 else ""
        return cls("+".join(numerics for numerics, _ in kinds), why_not)

    def system_fingerprint(self, adapter_id: str = "") -> str:
        digest = sha256(f"{self.numerics}/{adapter_id}".encode()).hexdigest()[:12]
        return f"fp_{digest}_inexact" if self.why_not else f"fp_{digest}"

    def cache_salt(self, salt: bytes) -> bytes:
        """For a request that has `salt`. No other is a digest of the byte 0xFC.

        Workers with other numerics may exchange KV, and keep it in every cache tier. Under this salt they
        never do, so a deterministic request finds only KV that has its own bits.
        """
        return salt if self.why_not else sha256(b"\xfc%s\xfc%s" % (self.numerics.encode(), salt)).digest()
