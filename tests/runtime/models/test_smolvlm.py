"""The real SmolVLM, on an image that is drawn here."""

import pytest
from PIL import Image, ImageDraw

from tests.support.models.vision import SMOLVLM, ask, reference_answer, request_for, run, served
from tests.support.runners.in_process import load_runner

pytestmark = pytest.mark.slow


def test_it_describes_an_image_as_under_transformers():
    image = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(image).ellipse((100, 50, 300, 250), "red")
    chat = ask(image, "What shape and color is this?", detail="low")
    runner = load_runner(SMOLVLM, max_total_tokens=256, chunked_prefill_size=48)
    (output,) = run(runner, [request_for(SMOLVLM, chat, 7)])
    assert output == reference_answer(SMOLVLM, chat, 7, do_image_splitting=False)[0]
    assert "circle" in served(SMOLVLM).model.decode(output).lower()
