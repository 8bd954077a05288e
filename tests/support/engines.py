"""An engine in this process."""

from unittest import mock

import torch

from baton_runtime.checkpoint import Checkpoint
from baton_runtime.engine.assembly import assemble
from baton_runtime.engine.engine import Engine
from baton_runtime.models.catalog import read_config
from baton_runtime.options import EngineOptions
from baton_runtime.protocol import SamplingParams
from baton_runtime.scheduler.request import Request
from baton_runtime.scheduler.scheduler import Scheduler


def load_engine(model, device="cpu", **options):
    options, checkpoint = EngineOptions(**options), Checkpoint(str(model), None)
    config = read_config(checkpoint.config, options.context_length)
    return assemble(config, checkpoint.weight_files(), options, torch.device(device), 1, samples=True)


def generate(engine, prompts, params, scheduler=None):
    """Each prompt's output, with two steps in flight as in a worker."""
    scheduler, waits = scheduler or Scheduler(engine.limits), []
    length = engine.limits.context_length
    requests = [Request.to_generate(prompt, [], params, length) for prompt in prompts]
    for request in requests:
        scheduler.add(request)
    while scheduler.waiting or scheduler.active:
        while len(waits) < 2 and (step := scheduler.schedule()):
            waits.append(engine.launch(step))
        scheduler.commit(waits.pop(0)())
    return [request.tokens[request.prompt_length :] for request in requests]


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
        while step := scheduler.schedule():
            for request in scheduler.commit(engine.launch(step)()):
                logits[request].append(latest[step.rows.index(request.row)].clone())
    outputs = [request.tokens[request.prompt_length :] for request in logits]
    return engine, outputs, [torch.stack(rows) for rows in logits.values()]
