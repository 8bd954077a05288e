"""A batch's multimodal inputs: the images that its sequences compute, and how they shift M-RoPE."""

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
