"""An engine in this process."""

import time
from dataclasses import dataclass, field
from unittest import mock

import torch

from baton_runtime.checkpoint import Checkpoint
from baton_runtime.engine.assembly import assemble
from baton_runtime.engine.engine import Engine
from baton_runtime.models.catalog import read_config
from baton_runtime.options import EngineOptions
from baton_runtime.protocol import Failure, Generate, SamplingParams
from baton_runtime.scheduler.request import Request
from baton_runtime.scheduler.scheduler import Scheduler
from baton_runtime.scheduler.speculation import scheduler_for
from baton_runtime.scheduler.step import Step
from baton_runtime.worker.decode import Decodes

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"


def load_engine(model, device="cpu", samples=True, **options):
    options, checkpoint = EngineOptions(**options), Checkpoint(str(model), None)
    config = read_config(checkpoint.config, options.context_length)
    return assemble(config, checkpoint.weight_files(), options, torch.device(device), 1, samples)


def generate(engine, prompts, params, scheduler=None):
    """Each prompt's output."""
    return [
        answer.tokens for answer in serve(engine, [(prompt, [], params) for prompt in prompts], scheduler)
    ]


def recorded_logits(model, prompts, steps, device="cpu", **options):
    """Generate greedily. Returns the engine, the outputs, and each one's logits as [steps, vocabulary]."""
    vocab, sample = Checkpoint(str(model), None).config["vocab_size"], Engine.sample
    latest = torch.zeros(len(prompts), vocab, device=device)

    def recording(engine, hidden, arrays):  # CUDA graphs capture this copy too
        latest[: len(hidden)] = engine.model.logits(hidden)
        return sample(engine, hidden, arrays)

    with mock.patch.object(Engine, "sample", recording):
        engine = load_engine(model, device, max_running_requests=len(prompts), **options)
        scheduler, length = Scheduler(engine.limits), engine.limits.context_length
        logits = {Request.to_generate(prompt, [], SamplingParams(steps), length): [] for prompt in prompts}
        for request in logits:
            scheduler.add(request)
        while steps := scheduler.schedule():
            for request in scheduler.commit([engine.launch(steps[0])()]):
                logits[request].append(latest[steps[0].rows.index(request.row)].clone())
    outputs = [request.tokens[request.prompt_length :] for request in logits]
    return engine, outputs, [torch.stack(rows) for rows in logits.values()]


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    prompt_scores: list | None = None
    embedding: bytes | None = None
    finish: str | None = None
    failure: Failure | None = None


def serve(engine, orders, scheduler=None, on_finish=lambda: None):
    """What a router hears from a decode worker about each (prompt, output so far, parameters).

    Two steps are in flight, as in a worker.
    """

    def launch(steps):
        wait = engine.launch(steps[0])
        return lambda: [wait()]

    engine.shaping.due(Step(unshaped=list(range(engine.limits.max_running))))  # an earlier scheduler's
    return converse(scheduler or scheduler_for(engine.limits), launch, orders, on_finish)


def converse(scheduler, launch, orders, on_finish=lambda: None):
    """`launch` takes a step for each lane, and returns what waits for their results."""
    answers, waits = [Answer() for _ in orders], []

    class Router:
        def send(self, outputs):
            for item in outputs.items:
                answer = answers[item.id]
                answer.tokens += item.tokens
                answer.scores += item.scores or []
                answer.finish, answer.failure = item.finish, item.failure
                if item.start:
                    answer.prompt_scores, answer.embedding = item.prompt_scores, item.embedding
                if item.finish:
                    on_finish()

    decodes, router = Decodes(scheduler, None, False, time.monotonic), Router()
    for number, (prompt, output, params) in enumerate(orders):
        decodes.receive(router, Generate(number, prompt, params, output, attempt=1))
    while scheduler.waiting or scheduler.active:
        while steps := scheduler.schedule():
            waits.append(launch(steps))
        decodes.progress(scheduler.commit(waits.pop(0)()))
    return answers
