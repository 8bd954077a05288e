"""Compiling a grammar for trial, in a child process that runs this file.

llguidance follows references by recursion, some small schemas take it minutes, and nothing can interrupt it.
So only a process can bound it: a grammar that would crash or stall a worker ends that process instead.
"""

import atexit
import json
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

SECONDS = 2  # of processor time
MEMORY_BYTES = 256 << 20
STACK_BYTES = 3 << 19  # below the 2 MiB that a worker's threads have at the least

_DEATHS = {
    -signal.SIGPROF: f"it takes more than {SECONDS} s to compile",
    -signal.SIGABRT: f"it takes more than {MEMORY_BYTES >> 20} MiB to compile",
    -signal.SIGSEGV: "its references or properties run too deep to compile",
    -signal.SIGBUS: "its references or properties run too deep to compile",
}

_idle: list[subprocess.Popen[bytes]] = []  # as many as there have been trials at one time


def fault_of(grammar: str, *, has_tokens: bool) -> str:
    """Empty if there is none. A grammar that names tokens is only compiled, and any other is also started."""
    child = _child()
    assert child.stdin and child.stdout
    with suppress(BrokenPipeError):
        child.stdin.write(json.dumps([grammar, has_tokens]).encode() + b"\n")
        child.stdin.flush()
    if line := child.stdout.readline():
        _idle.append(child)
        return str(json.loads(line))
    if (status := _end(child)) not in _DEATHS:
        raise RuntimeError(f"the process that checks grammars ended with status {status}")
    return _DEATHS[status]


def _child() -> subprocess.Popen[bytes]:
    with suppress(IndexError):
        while (child := _idle.pop()).poll() is not None:
            _end(child)
        return child
    # It ends with its input, and must outlast a signal to the group while the router drains.
    pipe, command = subprocess.PIPE, [sys.executable, "-P", __file__]
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, process_group=0)


def _end(child: subprocess.Popen[bytes]) -> int:
    child.communicate()
    return child.returncode


@atexit.register
def _end_all() -> None:
    while _idle:
        _end(_idle.pop())


def _serve() -> None:
    tokenizer, limits = LLTokenizer("byte"), LLParserLimits(verbose_errors=False)

    def fault(grammar: str, has_tokens: bool) -> str:
        if has_tokens:
            failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=limits)
            return messages[0] if failed else ""
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        return matcher.get_error()

    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            answer = fault(*json.loads(line))
        except BaseException as error:  # a Rust panic is no `Exception`
            answer = f"panic: {error}"
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is already lower, or the system has none
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve).start()
