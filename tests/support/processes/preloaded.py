"""What the fork server imports, once, for all the routers, workers and ranks that tests fork from it."""

import gc
import importlib

MODULES = (
    "baton_runtime.router.process",
    "baton_runtime.worker.process",
    "baton_runtime.worker.loading",
    "baton_runtime.worker.core",
    "baton_runtime.parallel.init_groups",
    "tests.support.processes.ranks",
)

gc.disable()  # collections would add half to the time
for name in MODULES:
    importlib.import_module(name)
gc.freeze()  # or a collection in a fork would copy the pages that they all share
gc.enable()
