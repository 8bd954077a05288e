"""A model runner in this process, and a decode worker around it."""

import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.kv_transfer.prefill_connector import PrefillConnector, handoff_receiver
from baton_runtime.kv_transfer.prefix_lender import reverse_lender
from baton_runtime.lora.peft import LoRAAdapter
from baton_runtime.model_runner.build import CUDA_GRAPHS, build_runner
from baton_runtime.model_runner.runner import ModelRunner
from baton_runtime.models.registry import read_config
from baton_runtime.options import EngineOptions
from baton_runtime.protocol.messages import Failure, GenerateRequest, SamplingParams
from baton_runtime.sampling.sampler import Sampler
from baton_runtime.scheduler.caches import ReplicaCaches
from baton_runtime.scheduler.output import ScheduledBatch
from baton_runtime.scheduler.request import Request
from baton_runtime.scheduler.scheduler import Scheduler
from baton_runtime.scheduler.speculation import planner_for
from baton_runtime.worker.decode import DecodeRole
from baton_runtime.worker.role import advance
from tests.support.runners.graphs import FakeGraphs, capturable_torch_attention

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"


def load_runner(
    model,
    device="cpu",
    samples=True,
    adapters=(),
    tokenizer=None,
    recorder=CUDA_GRAPHS,
    groups=None,
    **options,
):
    """`options` are the engine's. `groups` make it one rank of several, which share the device."""
    options, checkpoint = EngineOptions(**options), Checkpoint(str(model), None)
    config, share = (
        read_config(checkpoint.config, options.context_length, options.model_impl),
        1 / groups.topology.ranks if groups else 1,
    )
    loaded = [LoRAAdapter(str(number), str(source)) for number, source in enumerate(adapters, 1)]
    given = config, checkpoint.weight_files(), options, torch.device(device), share, samples, groups
    with capturable_torch_attention() if isinstance(recorder, FakeGraphs) else nullcontext():
        return build_runner(*given, adapters=loaded, tokenizer=tokenizer, recorder=recorder)


def scheduler_for(limits):
    """It speculates if the runner does."""
    return Scheduler(limits, speculation=planner_for(limits))


def adapter_ids(adapters, *schedulers):
    """Of the base model and then of each. The schedulers need not count them, since the pool holds all."""
    ids = [LoRAAdapter("any", str(source)).digest for source in adapters]
    for scheduler in schedulers:
        scheduler.adapters.sizes |= dict.fromkeys(ids, 0)
    return ["", *ids]


def unified_role(scheduler):
    """The role of a decode worker that has no prefill worker."""
    staging = SimpleNamespace(members=[[0]], state_layout=())
    receiver, unused = (
        handoff_receiver(staging, EngineOptions(), time.monotonic),
        ReplicaCaches(scheduler.limits, 0),
    )
    connector = PrefillConnector(staging, receiver, None, None, EngineOptions())
    lender = reverse_lender(unused, staging, receiver, time.monotonic)
    return DecodeRole(scheduler, connector, lender, False, time.monotonic)


def generate(runner, prompts, params, scheduler=None):
    """Each prompt's output."""
    return [
        answer.tokens for answer in serve(runner, [(prompt, [], params) for prompt in prompts], scheduler)
    ]


def recorded_logits(model, prompts, steps, device="cpu", chosen=None, **options):
    """Generate greedily, with the adapter `chosen` for each prompt.

    Returns the runner, the outputs, and each one's logits as [steps, vocabulary].
    """
    config, sample = Checkpoint(str(model), None).config, Sampler.sample
    vocab = config.get("text_config", config)["vocab_size"]
    latest = torch.zeros(len(prompts), vocab, device=device)

    def recording(sampler, hidden, arrays):  # CUDA graphs capture this copy too
        latest[: len(hidden)] = sampler.logits(hidden)
        return sample(sampler, hidden, arrays)

    with mock.patch.object(Sampler, "sample", recording):
        runner = load_runner(model, device, max_running_requests=len(prompts), **options)
        scheduler, length = Scheduler(runner.limits), runner.limits.context_length
        ids = adapter_ids(options.get("adapters", ()), scheduler)
        logits = {
            Request.for_generation(
                prompt, [], SamplingParams(steps, adapter_id=ids[adapter]), length, runner.limits.rope_switch
            ): []
            for prompt, adapter in zip(prompts, chosen or [0] * len(prompts), strict=True)
        }
        for request in logits:
            scheduler.add(request)
        while scheduled := scheduler.schedule():
            steps = scheduled.batches
            for request in scheduler.commit([runner.execute_model(steps[0])()]).requests:
                logits[request].append(latest[steps[0].rows.index(request.row)].clone())
    outputs = [request.tokens[request.num_prompt_tokens :] for request in logits]
    return runner, outputs, [torch.stack(rows) for rows in logits.values()]


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    embedding: bytes | None = None
    finish: str | None = None
    failure: Failure | None = None


def serve(runner, requests, scheduler=None, on_finish=lambda: None):
    """What a router hears from a decode worker about each (prompt, output so far, parameters).

    Two steps are in flight, as in a worker.
    """

    def launch(steps):
        wait = runner.execute_model(steps[0])
        return lambda: [wait()]

    forget_requests(runner)
    return converse(scheduler or scheduler_for(runner.limits), launch, requests, on_finish)


def forget_requests(runner):
    """Those of an earlier scheduler."""
    runner.sampler.update(ScheduledBatch(ended_processors=list(range(runner.limits.max_running))))


class Router:
    """Gathers a decode worker's outputs in `answers`, by the requests' ids."""

    def __init__(self, answers, on_finish=lambda: None):
        self._answers, self._on_finish = answers, on_finish

    def send(self, outputs):
        for item in outputs.items:
            answer = self._answers[item.id]
            answer.tokens += item.tokens
            answer.logprobs += item.logprobs or []
            answer.finish, answer.failure = item.finish, item.failure
            if item.start:
                answer.prompt_logprobs, answer.embedding = item.prompt_logprobs, item.embedding
            if item.finish:
                self._on_finish()


def converse(scheduler, launch, requests, on_finish=lambda: None):
    """`launch` takes a batch for each DP rank, and returns what waits for their results."""
    answers, waits = [Answer() for _ in requests], []
    decodes, router = unified_role(scheduler), Router(answers, on_finish)
    for number, (prompt, output, params) in enumerate(requests):
        decodes.receive(router, GenerateRequest(number, prompt, params, output, attempt=1))
    outputs = None
    while True:
        advance(scheduler, decodes, lambda batches: waits.append(launch(batches)), outputs)
        if not waits:
            break
        outputs = scheduler.commit(waits.pop(0)())
    assert not (scheduler.waiting or scheduler.num_active), "the scheduler is stuck"
    return answers


@torch.inference_mode()
def across_a_handoff(decode, prompt, steps):
    """The output and its logits, when another runner with the same weights computes the prompt in chunks."""
    limits, (*prefix, token) = decode.limits, prompt
    prefill = ModelRunner(
        decode.model, decode.ctx, decode.attention, limits, samples=False, recurrence=decode.recurrence
    )
    groups, each = range(len(limits.cache_kinds)), -(-(len(prompt) + steps) // limits.page_size)
    sent = [list(range(group * each, (group + 1) * each)) for group in groups]
    received = [pages[::-1] for pages in sent[::-1]]
    for start in range(0, len(prefix), limits.chunk_tokens):
        chunk = prefix[start : start + limits.chunk_tokens]
        end, packed = start + len(chunk), torch.empty(len(chunk) * decode.pool.token_bytes, dtype=torch.uint8)
        prefill.execute_model(
            ScheduledBatch([0], [end], [len(chunk)], chunk, new_pages=[(0, g, 0, sent[g]) for g in groups])
        )()
        prefill.pool.pack(sent, start, end, packed)
        decode.pool.unpack(received, start, end, packed)
    output, logits = [], []
    for end in range(len(prompt), len(prompt) + steps):
        step = ScheduledBatch([0], [end], [1], [token], 1, new_pages=[(0, g, 0, received[g]) for g in groups])
        logits.append(decode.model.logits(decode.eager.run(decode.eager.prepare(step, None)).hidden)[0])
        output.append(token := int(logits[-1].argmax()))
    return [output], [torch.stack(logits)]
