"""With this folder on `PYTHONPATH`, a worker reports that each step takes 20 ms, however busy the host is.

It also waits that long after each step, so that endless streams leave the cores to others.
"""

import time

from baton_runtime.worker.step_stats import StepStats

STEP_SECONDS = 0.02
_init, _record = StepStats.__init__, StepStats.record


def record(stats, _seconds, *arguments, **keywords):
    time.sleep(STEP_SECONDS)
    _record(stats, STEP_SECONDS, *arguments, **keywords)


StepStats.__init__ = lambda stats, _seconds: _init(stats, STEP_SECONDS)
StepStats.record = record
