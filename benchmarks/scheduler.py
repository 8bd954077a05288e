"""The scheduler's CPU time for a decode step, by batch size, with an empty prefix cache and a full one.

Usage: python benchmarks/scheduler.py
"""

import random
import time

from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ModelRunnerOutput
from baton_runtime.scheduler.request import Request
from baton_runtime.scheduler.scheduler import Scheduler

PAGES, PAGE_SIZE = 1 << 18, 16
PROMPT_TOKENS = 1024
STEPS = 128
ROUNDS = 5  # the best counts: on a shared machine, others evict the larger batch from the CPU's caches


def add(scheduler: Scheduler, prompt_tokens: int, max_tokens: int) -> None:
    prompt = random.choices(range(30000), k=prompt_tokens)
    scheduler.add(Request.for_generation(prompt, [], SamplingParams(max_tokens), 1 << 15))


def step(scheduler: Scheduler) -> None:
    planned = scheduler.schedule()
    assert planned
    scheduler.commit([ModelRunnerOutput([7] * len(planned.batches[0].rows))])


def microseconds(requests: int, full_cache: bool) -> float:
    scheduler = Scheduler(EngineLimits(30000, 1 << 15, PAGES, PAGE_SIZE, requests, requests, 1 << 20))
    for _ in range(PAGES * PAGE_SIZE // 8192 if full_cache else 0):
        add(scheduler, 8192, 1)
        step(scheduler)
    for index in range(requests):  # uneven, so that some need a page in every step
        add(scheduler, PROMPT_TOKENS + index % PAGE_SIZE, 2 * STEPS)
    while scheduler.pending_tokens():
        step(scheduler)
    began = time.process_time()
    for _ in range(STEPS):
        step(scheduler)
    seconds = time.process_time() - began
    assert scheduler.num_active == requests
    return 1e6 * seconds / STEPS


if __name__ == "__main__":
    for full in (False, True):
        for count in (256, 2560):
            spent = min(microseconds(count, full) for _ in range(ROUNDS))
            cache = "full" if full else "empty"
            print(
                f"{count:5} requests, {cache:5} cache: {spent:5.0f} us a step, {spent / count:.2f} a request"
            )
