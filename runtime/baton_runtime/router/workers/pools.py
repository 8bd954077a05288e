"""The ready workers, grouped into pools. Only workers of one fingerprint can share a request."""

from collections.abc import Collection

from baton_runtime.api.errors import ApiError, unavailable
from baton_runtime.determinism import Determinism
from baton_runtime.live_config import LiveConfig, Rollout
from baton_runtime.protocol.messages import WorkerFeature
from baton_runtime.router.workers.registry import WorkerRegistry
from baton_runtime.router.workers.remote import RemoteWorker
from baton_runtime.router.workers.transfer_health import TransferHealth

DecodePools = dict[str, list[RemoteWorker]]  # by fingerprint


class WorkerPools:
    def __init__(self, registry: WorkerRegistry, transfer_health: TransferHealth) -> None:
        self._registry, self._transfer_health = registry, transfer_health
        self.rollout, self.wake_failure = Rollout(), ""

    def configure(self, config: LiveConfig) -> None:
        self.rollout, self.wake_failure = config.rollout, config.wake_failure

    def admits(self, worker: RemoteWorker) -> bool:
        """Whether it may get clients' requests."""
        if (admitted := self.rollout.admitted) is None or worker.revision in admitted:
            return True
        if worker.revision in self.rollout.barred:
            return False
        peers = (w for w in self._registry.workers if w.ready and w.info.role == worker.info.role)
        return not any(peer.revision in admitted for peer in peers)

    def ready_workers(self, features: Collection[WorkerFeature] = ()) -> list[RemoteWorker]:
        """Only those that have a request's `features`. The others would serve it wrongly."""
        admitted = self.rollout.admitted
        return [
            w
            for w in self._registry.workers
            if w.ready
            and (admitted is None or w.revision in admitted or self.admits(w))
            and not (features and w.info.lacks(features))
        ]

    def serving(self, features: Collection[WorkerFeature] = ()) -> DecodePools:
        """The decode workers that can answer."""
        ready = self.ready_workers(features)
        with_prefill = {worker.info.fingerprint for worker in ready if worker.info.role == "prefill"}
        pools: DecodePools = {}
        for worker in ready:
            info = worker.info
            if info.role == "decode" and (not info.needs_prefill or info.fingerprint in with_prefill):
                pools.setdefault(info.fingerprint, []).append(worker)
        return pools

    def preferred(self, features: Collection[WorkerFeature] = ()) -> DecodePools:
        """`serving` without the workers that are cut off, unless no others are left.

        Those are still worth a try, since their fault may have healed since the last probe.
        """
        pools = self.serving(features)
        working = {key: [w for w in pool if not self.is_cut_off(w)] for key, pool in pools.items()}
        return {fingerprint: pool for fingerprint, pool in working.items() if pool} or pools

    def determinism_with(self, worker: RemoteWorker) -> Determinism:
        """Of it and the others of both roles that a request on it may also meet."""
        infos = (w.info for w in self.ready_workers() if w.info.fingerprint == worker.info.fingerprint)
        return Determinism.of([worker.info, *infos])

    def is_cut_off(self, decode: RemoteWorker) -> bool:
        """Whether it needs KV from a prefill worker, and none reaches it."""
        return decode.info.needs_prefill and self._transfer_health.state_of(decode) == "fails"

    def why_none_serves(self) -> ApiError:
        ready = [worker.info for worker in self.ready_workers()]
        decode, prefill = (
            ", ".join(sorted({info.fingerprint for info in ready if info.role == role}))
            for role in ("decode", "prefill")
        )
        if decode and prefill:
            return unavailable(
                f"the decode workers have the fingerprint {decode} and the prefill workers {prefill}; "
                "give both roles the same model, revision, dtype and chat template",
                "fingerprint_mismatch",
            )
        reason = "no decode worker is ready"
        if decode:
            reason = "no prefill worker is ready, and `disaggregate` is `always`"
        if self.wake_failure:
            return unavailable(f"{reason}, and none can start: {self.wake_failure}")
        problems = self._registry.problems
        if not all(map(self.admits, self._registry.workers)):
            problems.append("a new revision has not passed its checks")
        return unavailable("; ".join([reason, *problems]))
