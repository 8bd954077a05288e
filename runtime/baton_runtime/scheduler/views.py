"""What a step needs to know of its requests' images."""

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
            views.append((index, shift, [i for i in images if start < i.end and i.start < end]))
    return views
