"""The order that the load buffer gives its two streams, against a model of CUDA's events."""

from contextlib import contextmanager

import torch

from baton_runtime.kv_transfer.tiers.load_buffer import LoadBuffer


class Marker:
    """A stream or an event. `after` has the work that is certain to be over before what follows it."""

    def __init__(self, *_, **__):
        self.after = set()

    def record(self, stream):
        self.after = set(stream.after)

    def wait_event(self, other):
        self.after |= other.after

    wait_stream = wait_event


class FakeCuda:
    Stream = Event = Marker

    def __init__(self):
        self.own, self.before_fills = Marker(), []

    def current_stream(self):
        return self.own

    @contextmanager
    def stream(self, stream):
        yield
        self.before_fills.append(set(stream.after))
        stream.after.add(("fill", len(self.before_fills) - 1))


def test_a_half_is_filled_after_its_last_scatter_and_beside_that_of_the_other():
    cuda, places = FakeCuda(), []
    buffer = LoadBuffer(torch.empty(1100, dtype=torch.uint8), cuda)
    for number in range(5):
        rows = torch.randn(8, 16)
        with buffer.filled_with([rows[:3], rows[3:]]) as packed:
            assert torch.equal(packed, rows)
            assert ("fill", number) in cuda.own.after
            cuda.own.after.add(("scatter", number))
            places.append(packed.data_ptr())
        awaited = {earlier for kind, earlier in cuda.before_fills[number] if kind == "scatter"}
        assert awaited == set(range(number - 1))
    assert [place - places[0] for place in places] == [0, 512, 0, 512, 0]
