"""`host:port` strings, and the files in which processes on one host publish theirs."""

from pathlib import Path


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def write_address_file(path: str, host: str, port: int) -> None:
    """Readers never see half a file, provided that they skip names that start with a dot."""
    target = Path(path)
    partial = target.with_name(f".{target.name}")
    partial.write_text(join_address(host, port))
    partial.replace(target)
