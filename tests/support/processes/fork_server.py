"""A fork server that has imported torch and Baton, which is most of what starting a process costs.

A fork cannot use CUDA, and has the server's modules whatever its `PYTHONPATH` says.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
from contextlib import suppress

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.processes.preloaded"])


class ForkedModule:
    """`python -m MODULE ARGUMENTS` in a fork, with those parts of `subprocess.Popen` that tests use."""

    def __init__(self, command, log, environment):
        stdin, self.stdin = CONTEXT.Pipe(duplex=False)
        self._command = command
        self._process = CONTEXT.Process(target=_run, args=(command, stdin, log, environment), daemon=True)
        self._process.start()
        self.pid = self._process.pid
        stdin.close()

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if (status := self.poll()) is None:
            raise subprocess.TimeoutExpired(self._command, timeout)
        return status

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _run(command, stdin, log, environment):
    os.dup2(stdin.fileno(), 0)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.clear()
    os.environ.update(environment)
    if threads := environment.get("OMP_NUM_THREADS"):  # torch has read the server's
        import torch

        torch.set_num_threads(int(threads))
    _, _, module, *arguments = sys.orig_argv = command  # a leader starts its followers with that
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)
