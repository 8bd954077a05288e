"""A few processes that form one replica after another, for tests of parallel models.

They import what they run by name, so keep that in modules without transformers, which takes seconds.
"""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import time
import traceback
from collections import defaultdict, deque
from dataclasses import replace
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from baton_runtime.model_runner.devices import choose_device
from baton_runtime.options import EngineOptions
from baton_runtime.parallel.init_groups import join, open_rendezvous
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.scheduler.dp_metadata import DPMetadata
from baton_runtime.scheduler.request import Request
from baton_runtime.scheduler.scheduler import Scheduler
from baton_runtime.topology import Topology
from tests.support.processes import fork_server
from tests.support.runners.in_process import converse, forget_requests, load_runner

HOST = "127.0.0.1"
TIMEOUT_SECONDS = 100


class RankState:
    """What one process holds."""

    groups = device = runner = logits = recorder = None

    def join(self, topology, device, port):
        self.runner = self.groups = None
        if dist.is_initialized():
            dist.destroy_process_group()
        self.device = choose_device(device)
        self.groups = join(topology, self.device, HOST, port, TIMEOUT_SECONDS)

    def run(self, function, given):
        return function(self.groups, *given)

    def load(self, model, given):
        self.runner = runner = load_runner(model, self.device, groups=self.groups, **given)
        logits, self.recorder = runner.model.logits, given.get("recorder")

        def recording(hidden):
            self.logits = logits(hidden)
            return self.logits

        runner.model.logits = recording
        return runner.limits

    def replayed_graphs(self):
        return self.recorder.replayed

    def inspect(self, function, given):
        return function(self.runner, *given)

    def step(self, step, dp_metadata, with_logits):
        result = self.runner.execute_model(step, dp_metadata)()
        return result, self.logits.float().cpu().numpy() if with_logits and result.tokens else None


def _serve_calls(connection):
    faulthandler.register(signal.SIGUSR1)
    state = RankState()
    while True:
        try:
            method, given = pickle.loads(connection.recv_bytes())
            answer = getattr(state, method)(*given)
        except EOFError:
            os._exit(0)
        except Exception as error:
            error.add_note(traceback.format_exc())
            answer = error
        connection.send_bytes(pickle.dumps(answer))


class Ranks:
    """`devices` has each rank's, or one for all. A failure ends the processes; the next use starts more."""

    def __init__(self, count, *devices):
        self._devices = devices if len(devices) > 1 else (devices or ("cpu",)) * count
        self._processes, self._connections, self._topology = [], [], None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._connections, self._topology = [], [], None

    def run(self, function, layout, *given):
        """Each rank's `function(groups, *given)`. `layout` has engine options, such as `tp_size`."""
        self._join(Topology.of(EngineOptions(**layout)))
        return self.call("run", function, given)

    def load(self, model, **given):
        """`given` is as for `load_runner`. The replica lasts until the next `load` or `run`."""
        options = {name: value for name, value in given.items() if name in EngineOptions.model_fields}
        self._join(Topology.of(EngineOptions(**options)))
        limits = self.call("load", str(model), given)
        assert len(set(limits)) == 1, limits
        return Replica(self, self._topology, limits[0])

    def call(self, method, *given):
        for rank in range(self._topology.ranks):
            self.ask(rank, method, *given)
        return [self.answer(rank) for rank in range(self._topology.ranks)]

    def ask(self, rank, method, *given):
        self._connections[rank].send_bytes(pickle.dumps((method, given)))

    def answer(self, rank):
        """Raises any rank's error, since the others would wait for that one in vain."""
        try:
            while not self._answers[rank]:
                if not (ready := wait(self._connections, TIMEOUT_SECONDS)):
                    for process in self._processes:
                        os.kill(process.pid, signal.SIGUSR1)
                        time.sleep(0.2)
                    raise TimeoutError(f"rank {rank} hangs; the ranks' stacks are on stderr")
                for connection in ready:
                    if isinstance(answer := pickle.loads(connection.recv_bytes()), Exception):
                        raise answer
                    self._answers[self._connections.index(connection)].append(answer)
        except BaseException:
            self.__exit__()
            raise
        return self._answers[rank].popleft()

    def _join(self, topology):
        if not self._processes:
            self._start()
        if topology != self._topology:
            rendezvous, self._topology = open_rendezvous(HOST), topology
            for rank in range(topology.ranks):
                self.ask(rank, "join", replace(topology, rank=rank), self._devices[rank], rendezvous.port)
            for rank in range(topology.ranks):
                self.answer(rank)
            self._rendezvous.append(rendezvous)  # NCCL's groups go on using theirs

    def _start(self):
        context = fork_server.CONTEXT if self._devices[0] == "cpu" else multiprocessing.get_context("spawn")
        self._answers, self._rendezvous = defaultdict(deque), []
        for _ in self._devices:
            ours, theirs = context.Pipe()
            self._processes.append(context.Process(target=_serve_calls, args=(theirs,), daemon=True))
            self._processes[-1].start()
            self._connections.append(ours)
            theirs.close()


class Replica:
    """This process schedules, as a leader would."""

    def __init__(self, ranks, topology, limits):
        self.ranks, self.topology, self.limits = ranks, topology, limits
        self.steps = []  # all that were launched, each a list by DP rank

    def scheduler(self):
        return Scheduler(self.limits, self.topology.dp_size, self.topology.pp_size)

    def inspect(self, function, *given):
        """Each rank's `function(runner, *given)`."""
        return self.ranks.call("inspect", function, given)

    def launch(self, steps, logits=None):
        """The function returned gives each DP rank's result, and appends their logits to `logits`."""
        views = [replace(self.topology, rank=rank) for rank in range(self.topology.ranks)]
        for view in views:
            self.ranks.ask(view.rank, "step", steps[view.dp_rank], DPMetadata.of(steps), logits is not None)
        self.steps.append(steps)

        def results():
            last_stage = [self.ranks.answer(view.rank) for view in views][-self.topology.tp_size :]
            reports = last_stage[:: self.topology.attn_tp_size]
            if logits is not None:
                logits.append([rows for _, rows in reports])
            return [result for result, _ in reports]

        return results

    def serve(self, requests, scheduler=None):
        """As `in_process.serve`."""
        self.inspect(forget_requests)
        return converse(scheduler or self.scheduler(), self.launch, requests)

    def generate(self, prompts, params, scheduler=None):
        return [answer.tokens for answer in self.serve([(p, [], params) for p in prompts], scheduler)]

    def recorded_logits(self, prompts, count, scheduler=None, adapter_ids=None):
        """Generate greedily. Returns the outputs, and each one's logits as [count, vocabulary]."""
        scheduler, in_flight, latest = scheduler or self.scheduler(), deque(), []
        length, switch = self.limits.context_length, self.limits.rope_switch
        logits = {
            Request.for_generation(prompt, [], SamplingParams(count, adapter_id=adapter), length, switch): []
            for prompt, adapter in zip(prompts, adapter_ids or [""] * len(prompts), strict=True)
        }
        for request in logits:
            scheduler.add(request)
        while scheduler.waiting or scheduler.num_active:
            while scheduled := scheduler.schedule():
                steps = scheduled.batches
                in_flight.append((steps, self.launch(steps, latest)))
            steps, results = in_flight.popleft()
            for request in scheduler.commit(results()).requests:
                row = latest[-1][request.dp_rank][steps[request.dp_rank].rows.index(request.row)]
                logits[request].append(torch.from_numpy(row))
        outputs = [request.tokens[request.num_prompt_tokens :] for request in logits]
        return outputs, [torch.stack(rows) for rows in logits.values()]
