"""A batch's multimodal inputs: the images that its sequences compute, and where a chunk may end."""

from msgspec.structs import replace

from baton_runtime.scheduler.output import MultimodalInput, ScheduledBatch
from baton_runtime.scheduler.request import Request


def mm_inputs_of(batch: ScheduledBatch, requests: list[Request]) -> list[MultimodalInput]:
    """Each batch says it all again, so the runner keeps nothing that a preemption or an abort outdates."""
    mm_inputs = []
    for index, request in enumerate(requests):
        if images := request.images:
            end = batch.ends[index]
            start = end - batch.counts[index]
            shift = sum(image.shift for image in images if image.end <= start)
            shown = [image for image in images if start < image.end and image.start < end]
            # The encoder caches its outputs by digest, and they too are shared only within a salt.
            salted = [replace(image, digest=image.digest + request.cache_salt) for image in shown]
            mm_inputs.append((index, shift, salted))
    return mm_inputs


def outside_images(request: Request, end: int) -> int:
    """`end`, or the start of the image that it would cut, for a model that computes each in one step."""
    return next((image.start for image in request.images if image.start < end < image.end), end)


def least_end(request: Request) -> int:
    """Where the shortest next chunk ends in such a model: after one token, or after its whole image."""
    start = request.num_scheduled_tokens
    return next((image.end for image in request.images if image.start <= start < image.end), start + 1)
