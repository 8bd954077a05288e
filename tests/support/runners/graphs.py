"""Fake CUDA graphs, so that a runner captures, pads and replays its steps on any device."""

from itertools import count
from unittest import mock

from baton_runtime.model_runner import backends
from baton_runtime.model_runner.cuda_graphs import GraphRecorder


class FakeGraphs(GraphRecorder):
    """A replay calls what was captured, with the arguments of then, and overwrites the same outputs."""

    def __init__(self, runs_at_capture=True):
        self.replayed = []  # each graph's number, in the order of capture
        self._runs_at_capture, self._numbers = runs_at_capture, None

    def supports(self, device):
        return True

    def captures_collectives(self, group):
        return True

    def has_room(self):
        return True

    def session(self):
        self._numbers = self._numbers or count()
        return self._record

    def _record(self, run):
        number, outputs = next(self._numbers), run() if self._runs_at_capture else None

        def replay():
            nonlocal outputs
            self.replayed.append(number)
            latest = run()
            outputs = outputs or latest
            for old, new in zip(outputs, latest, strict=True):
                if old is not None:
                    old.copy_(new)
            return outputs

        return replay


def _capturable(backend):
    """As a GPU backend's, what its first plan returned follows every later plan."""

    class Capturable(backend):
        captures_decodes = captures_extends = True

        def plan(self, *metadata):
            self._latest = super().plan(*metadata)
            return lambda *tensors: self._latest(*tensors)

    return Capturable


def capturable_torch_attention():
    """A runner that is built inside this context can have `FakeGraphs` with the torch reference."""
    names = "TorchAttention", "TorchMLA", "TorchRecurrence"
    return mock.patch.multiple(backends, **{name: _capturable(getattr(backends, name)) for name in names})
