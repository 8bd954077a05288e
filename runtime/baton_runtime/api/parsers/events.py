"""The events that a streaming parser emits, in the order of the model's text. No `text` is empty."""

from msgspec import Struct


class ReasoningDelta(Struct, frozen=True):
    text: str


class ContentDelta(Struct, frozen=True):
    text: str


class ToolCallStart(Struct, frozen=True):
    """A tool call begins. Calls are numbered from 0."""

    index: int
    name: str


class ArgumentsDelta(Struct, frozen=True):
    """More of the JSON text of the latest call's arguments."""

    index: int
    text: str


OutputEvent = ReasoningDelta | ContentDelta | ToolCallStart | ArgumentsDelta
