"""The parts of a reply, as they come. Every API is written from these."""

from typing import NamedTuple


class Text(NamedTuple):
    text: str


class Reasoning(NamedTuple):
    text: str


class CallBegun(NamedTuple):
    name: str


class CallArguments(NamedTuple):
    """A piece of JSON. The pieces make a whole object only if the call is complete."""

    text: str


class CallEnded(NamedTuple):
    is_complete: bool


Part = Text | Reasoning | CallBegun | CallArguments | CallEnded
