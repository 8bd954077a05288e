"""The manifest that `baton serve` was given, which is read again when it is edited."""

from baton_operator.cli.documents import read_manifest
from baton_runtime.file_stamp import FileStamp, file_stamp


class ManifestFile:
    def __init__(self, path: str, name: str | None) -> None:
        self.path = path
        self._read = self._seen = self._version()
        self.manifest = read_manifest(path, name)
        self._name = name

    def reload(self) -> bool:
        """Returns whether it was edited. A bad edit raises `SpecError` once, and leaves `manifest` as it was.

        An edit counts at the second call that sees it, so that a file is not read while it is half written.
        """
        before, self._seen = self._seen, self._version()
        if self._seen is None or self._seen != before or self._seen == self._read:
            return False
        self._read = self._seen
        manifest = read_manifest(self.path, self._name)
        if self._version() != self._read:
            return False
        self.manifest = manifest
        return True

    def _version(self) -> FileStamp | None:
        return None if self.path == "-" else file_stamp(self.path)
