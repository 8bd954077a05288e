"""Estimates of the memory that the parts of a request take in CPython, in bytes."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from operator import itemgetter

from starlette.types import Scope

from baton_runtime.api.bodies import MAX_CONTAINERS, MAX_VALUES, ImageInput
from baton_runtime.api.endpoint import RequestPlan
from baton_runtime.api.images import files, scaling
from baton_runtime.api.openai.choices import RequestChoice
from baton_runtime.protocol.images import ImageRules
from baton_runtime.protocol.messages import RequestOutput

REQUEST = 32 << 10  # its tasks and objects
CHOICE = 8 << 10
PROMPT_TOKEN, COMPACTED_TOKEN = 40, 8
SHORT_PROMPT = 4096  # tokens; not worth compacting
CHOICE_TOKEN = 11  # what each choice keeps of each prompt token, to route it
STREAMED_TOKEN = 48
COLLECTED_TOKEN = 100
SCORE = 100
RENDERED_SCORE = 70  # and as much for each alternative


def of_headers(scope: Scope) -> int:
    url = 3 * (len(scope["raw_path"]) + len(scope["query_string"]))
    return REQUEST + url + sum(len(name) + len(value) + 130 for name, value in scope["headers"])


def of_parsing(size: int) -> int:
    return 12 * size


def of_parsed(body: bytes) -> int:
    """One character beyond U+FFFF makes a whole string take four bytes for each."""
    text = len(body) if body.isascii() and not (b"\\" in body and b"\\u" in body) else 4 * len(body)
    containers = min(body.count(b"{") + body.count(b"["), MAX_CONTAINERS)
    return text + 40 * min(body.count(b","), MAX_VALUES) + 200 * containers


def of_planning(size: int) -> int:
    return 64 * size


def of_image_inputs(
    image_inputs: list[ImageInput], fetched: Mapping[str, bytes], rules: ImageRules
) -> tuple[dict[str, bytes], int]:
    """Their files by URL, and what it takes to decode and scale them, which only their headers tell."""
    files.check_image_count(len(image_inputs), image_inputs[0].param.partition("[")[0])
    sources, most, scaled = dict(fetched), 0, 0
    for image_input in image_inputs:
        source = sources[image_input.url] = files.read_url(image_input.url, image_input.param, sources)
        size, decoding = files.inspect(source, image_input.param)
        layout = scaling.lay_out(size, rules, image_input.low_detail)
        most = max(most, decoding, scaling.peak_bytes(size, layout))
        scaled += 3 * layout.tokens(rules.cell) * rules.cell**2
    return sources, most + scaled


def compacted(plan: RequestPlan, vocab_size: int) -> RequestPlan:
    """Its long prompts then share one object for each token id, and take a fifth of the memory."""
    for choice in plan.choices:
        if choice.opens_prompt and len(choice.prompt) > SHORT_PROMPT:
            with suppress(IndexError):  # only a worker refuses an image's token that the model lacks
                choice.prompt[:] = itemgetter(*choice.prompt)(_ids(vocab_size))
    return plan


@lru_cache(2)
def _ids(vocab_size: int) -> list[int]:
    return list(range(vocab_size))


def of_plan(plan: RequestPlan) -> int:
    size = 0
    for choice in plan.choices:
        size += CHOICE + CHOICE_TOKEN * len(choice.prompt)
        if choice.opens_prompt:
            each = COMPACTED_TOKEN if len(choice.prompt) > SHORT_PROMPT else PROMPT_TOKEN
            size += each * len(choice.prompt) + of_images(choice)
        if choice.params.prompt_logprobs is not None:  # they all come at once
            size += len(choice.prompt) * (SCORE + 12 * choice.params.prompt_logprobs)
    return size


def of_images(choice: RequestChoice) -> int:
    return sum(len(image.pixels) for image in choice.images)


def of_outputs(outputs: Iterable[tuple[RequestChoice, RequestOutput]]) -> int:
    """Once they are read into an answer."""
    size = 0
    for choice, output in outputs:
        logprobs = len(output.logprobs or ()) + len(output.prompt_logprobs or ())
        size += logprobs * (SCORE + RENDERED_SCORE * (1 + choice.alternatives))
        size += COLLECTED_TOKEN * len(output.tokens) + len(output.embedding or b"")
    return size
