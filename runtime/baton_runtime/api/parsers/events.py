"""The parts of an answer, in the order in which the model writes them. No `text` is empty."""

from msgspec import Struct


class Thinking(Struct, frozen=True):
    text: str


class Content(Struct, frozen=True):
    text: str


class Call(Struct, frozen=True):
    """A tool call begins. Calls are numbered from 0."""

    index: int
    name: str


class Arguments(Struct, frozen=True):
    """More of the JSON text of the latest call's arguments."""

    index: int
    text: str


Event = Thinking | Content | Call | Arguments
