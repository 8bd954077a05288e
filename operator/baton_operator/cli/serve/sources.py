"""Where a model, a draft model or an adapter is on this host."""

import os
from typing import Literal

from baton_operator.api.spec import SpecError
from baton_runtime.claims import PVC_SCHEME

SourceKind = Literal["model", "adapter", "draft model"]

_FIELD_AND_FLAG = {
    "model": ("model", "--model"),
    "adapter": ("adapters", "--lora"),
    "draft model": ("engine.speculativeDraftModelPath", "--speculative-draft-model-path"),
}


def absolute(source: str) -> str:
    """A folder's path, even if it does not exist yet. Any other source stays as it is.

    A plain path is not looked up, because a stalled mount would hang the caller.
    """
    folder = os.path.expanduser(source)
    return os.path.abspath(folder) if source.startswith((".", "~", "/")) or os.path.isdir(folder) else source


def locate(source: str, kind: SourceKind) -> str:
    """Raises if it cannot be there, so that no worker is started in vain."""
    if source.startswith(PVC_SCHEME):
        field, flag = _FIELD_AND_FLAG[kind]
        raise SpecError(f"spec.{field}: {source} exists only in a cluster; name a folder with {flag}")
    if os.path.isabs(found := absolute(source)) and not os.path.isdir(found):
        raise SpecError(f"there is no {kind} folder at {found}")
    return found
