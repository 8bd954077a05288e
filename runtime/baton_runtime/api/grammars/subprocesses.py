"""Child processes that compile grammars within limits of time and memory.

llguidance follows references by recursion, some small schemas take it minutes, and nothing can interrupt it.
So only a process can bound it: a grammar that would crash or stall a worker ends that process instead.
A check first gets a small allowance. Those that need more take turns, and none waits for another.
"""

import atexit
import json
import selectors
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from baton_runtime.api.cancellation import stop_if_abandoned
from baton_runtime.api.errors import ApiError
from baton_runtime.protocol.grammar_limits import CHECK_LIMITS

Child = subprocess.Popen[bytes]


class CompileAllowance(NamedTuple):
    seconds: float  # of processor time
    memory_bytes: int


QUICK, QUICK_CHILDREN = CompileAllowance(0.25, 48 << 20), 2
FULL = CompileAllowance(2, 160 << 20)
MAX_CACHED_RESULTS = 4096
MAX_RESULT_CHARACTERS = 4096  # a longer one is not kept
POLL_SECONDS = 0.05

_DEATHS = {
    -signal.SIGPROF: f"it takes more than {FULL.seconds} s to compile",
    -signal.SIGABRT: f"it takes more than {FULL.memory_bytes >> 20} MiB to compile",
    -signal.SIGSEGV: "its references or properties run too deep to compile",
    -signal.SIGBUS: "its references or properties run too deep to compile",
}


class GrammarTooCostly(Exception):
    """Its text says how, in words for the user."""


class _CheckResult(NamedTuple):
    answer: Any = None
    fault: str = ""


class _ThreadCpuClock(threading.local):
    seconds = 0.0


_clock = _ThreadCpuClock()
_idle: list[Child] = []
_quick_slots = threading.Semaphore(QUICK_CHILDREN)
_lock = threading.Lock()  # for the two below
_results: dict[bytes, _CheckResult] = {}  # by the digest of a job, the latest last
_in_full: dict[bytes, threading.Event] = {}  # the one job that has the full allowance, and its end


def cpu_seconds_spent() -> float:
    """The processor time of this thread's checks so far."""
    return _clock.seconds


def run_check(task: str, *arguments: object) -> Any:
    """The result of a method of `child.GrammarTasks`."""
    stop_if_abandoned()
    job = json.dumps([task, *arguments]).encode() + b"\n"
    key = blake2b(job, digest_size=16).digest()
    result = _recall(key)
    if result is None and key not in _in_full:
        result = _try_quickly(job, key)
    result = result or _try_in_full(job, key)
    if result.fault:
        raise GrammarTooCostly(result.fault)
    return result.answer


def _try_quickly(job: bytes, key: bytes) -> _CheckResult | None:
    """None if it needs more."""
    with _quick_slot():
        if known := _recall(key):
            return known
        child = _idle_child() or _start(QUICK)
        result = _run(child, job, QUICK)
        if child.returncode is not None:
            return None
        _idle.append(child)
    return _remember(key, result)


def _try_in_full(job: bytes, key: bytes) -> _CheckResult:
    own = threading.Event()
    with _lock:
        if _in_full and key not in _in_full:
            message = "this router is compiling another large schema; try again shortly"
            raise ApiError(429, "overloaded", message, headers={"Retry-After": "2"})
        ended = _in_full.setdefault(key, own)
    if ended is not own:
        while not ended.wait(POLL_SECONDS):
            stop_if_abandoned()
        return _recall(key) or _try_in_full(job, key)
    try:
        if known := _recall(key):
            return known
        result = _run(child := _start(FULL), job, FULL)
        _end(child)
        return _remember(key, result)
    finally:
        with _lock:
            _in_full.clear()
        own.set()


@contextmanager
def _quick_slot() -> Iterator[None]:
    while not _quick_slots.acquire(timeout=POLL_SECONDS):
        stop_if_abandoned()
    try:
        yield
    finally:
        _quick_slots.release()


def _run(child: Child, job: bytes, allowance: CompileAllowance) -> _CheckResult:
    assert child.stdin and child.stdout
    try:
        with suppress(BrokenPipeError):
            child.stdin.write(job)
            child.stdin.flush()
        with selectors.PollSelector() as output:
            output.register(child.stdout, selectors.EVENT_READ)
            while not output.select(POLL_SECONDS):
                stop_if_abandoned()
        line = child.stdout.readline()
    except BaseException:
        _end(child)
        raise
    if not line.endswith(b"\n"):
        status = child.wait()
        _end(child)
        if status not in _DEATHS:
            raise RuntimeError(f"the process that checks grammars ended with status {status}")
        _clock.seconds += allowance.seconds
        return _CheckResult(fault=_DEATHS[status])
    answer, seconds = json.loads(line)
    _clock.seconds += seconds
    return _CheckResult(answer, "it is too complex to compile" if answer is None else "")


def _recall(key: bytes) -> _CheckResult | None:
    with _lock:
        if result := _results.pop(key, None):
            _results[key] = result
    return result


def _remember(key: bytes, result: _CheckResult) -> _CheckResult:
    if len(str(result)) <= MAX_RESULT_CHARACTERS:
        with _lock:
            _results[key] = result
            if len(_results) > MAX_CACHED_RESULTS:
                del _results[next(iter(_results))]
    return result


def _idle_child() -> Child | None:
    with suppress(IndexError):
        while (child := _idle.pop()).poll() is not None:
            _end(child)
        return child
    return None


def _start(allowance: CompileAllowance) -> Child:
    """It ends with its input, and must outlast a signal to the group while the router drains."""
    script, pipe = Path(__file__).with_name("child.py"), subprocess.PIPE
    command = [sys.executable, "-P", str(script), json.dumps([*allowance, CHECK_LIMITS])]
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, process_group=0)


def _end(child: Child) -> None:
    with suppress(BrokenPipeError), child:  # which closes its pipes, and waits
        child.kill()


@atexit.register
def _end_all() -> None:
    while _idle:
        _end(_idle.pop())
