"""The time from `baton serve` to its first token, and the share of a GPU's free memory that is KV pool.

Usage: python benchmarks/start.py FOLDER [FLAG ...]

The flags go to `baton serve`. The GPU should be idle. Only a second start finds its kernels compiled.
"""

import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

GIB = 1 << 30


@contextmanager
def serving(model: str, flags: list[str], manifest: str = "") -> Iterator[tuple[str, float, str]]:
    """Its URL, its seconds to the first token, and its log so far. A `manifest` must name the model."""
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = vacant.getsockname()[1]
    url, body = f"http://127.0.0.1:{port}", {"model": model, "prompt": [10, 11], "max_tokens": 1}
    command = [sys.executable, "-m", "baton_operator", "serve", manifest or model, f"--port={port}"]
    command.append("--exit-with-parent")
    with tempfile.NamedTemporaryFile() as log, httpx.Client(timeout=600, trust_env=False) as http:
        began, server = time.perf_counter(), subprocess.Popen(command + flags, stdout=log, stderr=log)
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if http.post(f"{url}/v1/completions", json=body).is_success:
                        yield url, time.perf_counter() - began, Path(log.name).read_text()
                        return
                time.sleep(0.1)
            sys.exit(Path(log.name).read_text())
        finally:
            server.terminate()
            server.wait()


def report(model: str, seconds: float, log: str) -> None:
    print(f"{model}: first token after {seconds:.1f} s")
    if not shutil.which("nvidia-smi"):
        return
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    total = int(subprocess.check_output(query)) << 20
    free = (total - sum(file.stat().st_size for file in Path(model).glob("*.safetensors"))) / GIB
    pool = float(re.findall(r"the KV pool holds \d+ tokens in ([\d.]+) GiB", log)[0])
    print(f"the KV pool has {pool:.1f} GiB, {pool / free:.1%} of the {free:.1f} that the weights leave")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    with serving(sys.argv[1], sys.argv[2:]) as (_, *started):
        report(sys.argv[1], *started)
