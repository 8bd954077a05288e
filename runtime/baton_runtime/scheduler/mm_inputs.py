"""What a step needs to know of its requests' images."""

from msgspec.structs import replace

from baton_runtime.scheduler.output import MultimodalInput, ScheduledBatch
from baton_runtime.scheduler.request import Request


def mm_inputs_of(step: ScheduledBatch, members: list[Request]) -> list[MultimodalInput]:
    """Each step says it all again, so an engine keeps nothing that a preemption or an abort would outdate."""
    mm_inputs = []
    for index, request in enumerate(members):
        if images := request.images:
            end = step.ends[index]
            start = end - step.counts[index]
            shift = sum(image.shift for image in images if image.end <= start)
            shown = [image for image in images if start < image.end and image.start < end]
            # The encoder keeps its latest results by digest, and they too are shared only within a salt.
            mm_inputs.append(
                (index, shift, [replace(i, digest=i.digest + request.cache_salt) for i in shown])
            )
    return mm_inputs
