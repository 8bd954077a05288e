"""`python -m baton_runtime`, in which opening the checkpoint raises the error that $ERROR names."""

import os
import runpy
from unittest.mock import Mock

from baton_runtime.worker import lifecycle


class OutOfMemoryError(RuntimeError): ...


ERRORS = {
    "python": MemoryError(),
    "cuda": OutOfMemoryError("CUDA"),
    "cpu": RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    "other": KeyError(1),
}

lifecycle.Checkpoint = Mock(side_effect=ERRORS[os.environ["ERROR"]])
runpy.run_module("baton_runtime", run_name="__main__", alter_sys=True)
