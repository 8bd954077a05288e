"""Local copies of files in a folder on a claim, from that claim's file server."""

import os
import posixpath
import shutil
import tempfile
import urllib.error
import urllib.request
import weakref
from collections.abc import Iterable
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from urllib.parse import quote

from baton_runtime.claims import ClaimPath, files_token
from baton_runtime.options import SECRET_ENV, ConfigurationError, ModelDownloadFailed, ModelNotFound

SERVER_SECONDS = 10  # of silence

# A pod's HTTP_PROXY is for the Hub. It cannot reach another pod, and must not see the token.
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ClaimCopy:
    """`folder` is removed with this object."""

    def __init__(self, source: ClaimPath) -> None:
        if not source.server:
            raise ModelNotFound(f"model '{source}' was not found: a claim exists only in a cluster")
        self._source = source
        self.folder = Path(tempfile.mkdtemp(prefix="baton-claim-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def fetch_first(self, names: Iterable[str]) -> None:
        """The first of these files that the claim has, if it has any."""
        for name in names:
            if (self.folder / name).is_file() or self._fetch(name):
                return

    def _fetch(self, name: str) -> bool:
        model, partial = f"model {self._source.as_written!r}", self.folder / ".partial"
        path = posixpath.normpath(f"/{self._source.path}/{name}".replace("//", "/"))
        request = urllib.request.Request(f"http://{self._source.server}/files/{quote(path.lstrip('/'))}")
        request.add_unredirected_header("Authorization", f"Bearer {files_token(os.environ[SECRET_ENV])}")
        try:
            with _DIRECT.open(request, timeout=SERVER_SECONDS) as reply, partial.open("wb") as file:
                shutil.copyfileobj(reply, file)
                if reply.length:
                    raise IncompleteRead(b"", reply.length)
            partial.replace(self.folder / name)
        except (OSError, HTTPException) as error:
            status = error.code if isinstance(error, urllib.error.HTTPError) else None
            if status == 404:
                return False
            if status == 403:
                message = (
                    f"{name} of {model} cannot be read: it is no file, or the pods' user lacks permission"
                )
                raise ConfigurationError(message) from None
            cause = "it has another service secret" if status == 401 else error
            raise ModelDownloadFailed(
                f"{model} could not be downloaded from its claim's file server: {cause}"
            ) from None
        return True
