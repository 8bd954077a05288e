"""What a step needs to know of its requests' images."""

from msgspec.structs import replace

from baton_runtime.scheduler.request import Request
from baton_runtime.scheduler.step import Step, View


def views_of(step: Step, members: list[Request]) -> list[View]:
    """Each step says it all again, so an engine keeps nothing that a preemption or an abort would outdate."""
    views = []
    for index, request in enumerate(members):
        if images := request.images:
            end = step.ends[index]
            start = end - step.counts[index]
            shift = sum(image.shift for image in images if image.end <= start)
            shown = [image for image in images if start < image.end and image.start < end]
            # The encoder keeps its latest results by digest, and they too are shared only within a salt.
            views.append((index, shift, [replace(i, digest=i.digest + request.cache_salt) for i in shown]))
    return views
