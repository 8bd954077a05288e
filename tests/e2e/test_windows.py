"""Handoffs of models with sliding windows, between real replicas whose layouts and page sizes differ."""

import pytest

from tests.support.models.checkpoints import greedy
from tests.support.models.families import write_family
from tests.support.processes.layout_pairs import LayoutPairs

pytestmark = pytest.mark.slow


def assert_greedy(model, prompt, tokens):
    assert tokens == greedy(model, prompt, len(tokens))


@pytest.mark.parametrize(
    ("name", "source", "destination", "full_layers", "window_layers"),
    [("gemma2", "pp2", "tp2", 1, 2), ("gemma2", "dp2", "pp2", 1, 2), ("mistral", "tp2", "dp2", 0, 2)],
)
def test_a_prompt_ten_times_the_window_sends_only_the_window(
    tmp_path, name, source, destination, full_layers, window_layers
):
    model = write_family(tmp_path / "model", name)
    with LayoutPairs(tmp_path, model, [source], [destination], assert_greedy) as pairs:
        pairs.wait_ready()
        first = pairs.new_prompt(200)
        (start,) = pairs.hand_off(source, destination, [first])
        layer_bytes = pairs.token_bytes(destination) // (full_layers + window_layers)
        window = 199 - 160  # the last page of 16 begins at 192, and its window of 20 in the page at 160
        assert start.kv_bytes == (full_layers * 199 + window_layers * window) * layer_bytes

        (next_turn,) = pairs.hand_off(source, destination, [first + pairs.new_prompt(10)])
        assert next_turn.kv_bytes == (209 - 192) * pairs.token_bytes(destination)
        pairs.hand_off(source, destination, [pairs.new_prompt(length) for length in (2, 17, 33, 150, 90)])
        pairs.settled()
