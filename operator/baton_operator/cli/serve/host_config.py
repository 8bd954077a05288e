"""The router's live config on one host. It follows the manifest's tenants, Secrets and adapters."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import aiohttp
import msgspec

from baton_operator.api.names import Json
from baton_operator.api.rules import check_spec
from baton_operator.api.spec import Spec, SpecError
from baton_operator.cli.serve.manifest_file import ManifestFile
from baton_operator.cli.serve.process import say
from baton_operator.cli.serve.sources import absolute
from baton_operator.controller.config_push import PushError, push_config
from baton_operator.plan.key_status import NO_TENANTS
from baton_operator.tenants.config import build_config, declared_adapters, with_serial
from baton_operator.tenants.keys import TenantKeys, tenant_keys
from baton_runtime.live_config import DeclaredAdapter, LiveConfig
from baton_runtime.options import API_KEY_ENV

_POLL_SECONDS = 0.5
_LIVE_FIELDS = {"tenants", "api_key_secret_ref", "adapters"}
_OWN_KEY = f"the key of {API_KEY_ENV} or --api-key"
_STAYS_CLOSED = (
    "the file has no tenants or keys any more, so every request is refused; "
    "a restart is needed to serve without keys"
)


class HostConfig:
    """`own_key` is that of `--api-key`. The router has it for good, in place of `spec.apiKeySecretRef`.

    `lora_flags` names the adapters in `spec` that come from `--lora`. No edit changes them.
    """

    def __init__(
        self,
        path: Path,
        spec: Spec,
        file: ManifestFile | None,
        secret: str,
        own_key: str | None,
        lora_flags: Collection[str] = (),
    ) -> None:
        self.path, self.lora_flags = path, lora_flags
        self._spec, self._file, self._secret, self._own_key = spec, file, secret, own_key
        self._config = LiveConfig()
        # A manifest for a cluster need not have its Secret. One that was here and has gone is a fault.
        self._ignored = spec.api_key_secret_ref
        spec, keys = self._read_keys(spec, file.manifest.secrets if file else {})
        if clash := self._clash(keys):
            raise SpecError(f"{clash}, and would still work once revoked there; unset it")
        self._write(spec, keys)

    @property
    def adapters(self) -> tuple[DeclaredAdapter, ...]:
        return self._config.adapters

    @property
    def key_variable(self) -> str | None:
        """Where a client should keep its key, if it needs one. The next start would adopt BATON_API_KEY."""
        if self._own_key:
            return API_KEY_ENV
        return "KEY" if self._config.requires_key else None

    async def follow(self, router: Callable[[], str]) -> None:
        """Runs until it is cancelled. `router` gives the router's address, once it has one."""
        pushed = self._config
        async with aiohttp.ClientSession() as http:
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                if self._file:
                    await self._reload(self._file)
                if pushed is not self._config and router():
                    with contextlib.suppress(PushError):  # it is restarting
                        await push_config(http, router(), self._secret, self._config)
                        pushed = self._config
                        say("baton", "the router has the edited tenants, keys and adapters")

    async def _reload(self, file: ManifestFile) -> None:
        before = file.manifest.resource.spec
        try:
            if not await asyncio.to_thread(file.reload):
                return
            edited = file.manifest.resource.spec
            live = {field: getattr(edited, field) for field in _LIVE_FIELDS}
            live["adapters"] = [adapter for adapter in edited.adapters if adapter.name not in self.lora_flags]
            live["adapters"] += [
                adapter for adapter in self._spec.adapters if adapter.name in self.lora_flags
            ]
            spec = self._spec.model_copy(update=live)
            check_spec(spec, in_pods=False)
        except SpecError as error:
            say("baton", f"keeping the tenants, keys and adapters as they were: {error}")
            return
        if edited.model_dump(exclude=_LIVE_FIELDS) != before.model_dump(exclude=_LIVE_FIELDS):
            say(
                "baton",
                f"only tenants, keys and adapters follow {file.path}; its other changes need a restart",
            )
        spec, keys = self._read_keys(spec, file.manifest.secrets)
        if clash := self._clash(keys):
            say("baton", f"{clash}; restart without it to make it that tenant's alone")
        self._write(spec, keys)

    def _read_keys(self, spec: Spec, secrets: Mapping[str, Json]) -> tuple[Spec, TenantKeys]:
        """The spec comes back without an `apiKeySecretRef` that is ignored."""
        ref = spec.api_key_secret_ref
        if ref != self._ignored or (ref and ref.name in secrets):
            self._ignored = None
        if ref and (self._own_key or self._ignored):
            cause = "--api-key overrides it" if self._own_key else "add its Secret, or pass --api-key"
            say("baton", f"ignoring spec.apiKeySecretRef ({cause})")
            spec = spec.model_copy(update={"api_key_secret_ref": None})
        return spec, tenant_keys(spec.all_tenants, secrets)

    def _clash(self, keys: TenantKeys) -> str | None:
        for tenant, listed in keys.keys.items():
            if self._own_key and self._own_key.encode() in listed:
                return f"{_OWN_KEY} is also a key of tenant {tenant}"
        return None

    def _write(self, spec: Spec, keys: TenantKeys) -> None:
        for message in keys.messages:
            say("baton", message)
        if self._own_key:
            if spec.tenants is not None:
                say("baton", f"{_OWN_KEY} belongs to the tenant default, and no edit of the file revokes it")
        elif spec.requires_key and not spec.all_tenants:
            say("baton", NO_TENANTS)
        elif self._config.requires_key and not spec.requires_key:  # a file that is cut short looks like this
            say("baton", _STAYS_CLOSED)
            spec = spec.model_copy(update={"tenants": []})
        config = build_config(spec, keys, self._secret, declared_adapters(spec, absolute))
        self._config = with_serial(config, self._config)
        draft = self.path.with_suffix(".new")  # a router that restarts may read it at any time
        draft.write_bytes(msgspec.json.encode(self._config))
        draft.replace(self.path)
