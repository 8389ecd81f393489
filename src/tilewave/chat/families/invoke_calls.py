"""Calls of the form <invoke name="NAME"><parameter name="KEY">VALUE</parameter></invoke>, within a tag for them all."""

import re
from collections.abc import Callable, Sequence

from tilewave.chat.families import tagged_calls
from tilewave.chat.families.family import Call, Family, StrictCall, Tags
from tilewave.chat.reader import Reading
from tilewave.chat.reply import Reply


def _read_key(reply: Reply) -> Reading[tuple[str, None]]:
    return (yield from reply.read_name('">'))[0], None


class Invoking(Family):
    def __init__(
        self,
        groups: Sequence[str],
        prefix: str = "",
        read_key: Callable[[Reply], Reading[tuple[str, bool | None]]] = _read_key,
        attributes: tuple[str, str] = ("", ""),
    ) -> None:
        """`groups` names the outer tag, and `prefix` begins the inner tags' names.

        `attributes` follow a parameter's name, for a value in JSON and for a string.
        """
        self.openings = tuple(f"<{group}>" for group in groups)
        self._group_ends = tuple(f"</{group}>" for group in groups)
        self._invoke, self._invoke_end = f'<{prefix}invoke name="', f"</{prefix}invoke>"
        key, value_end = f'<{prefix}parameter name="', f"</{prefix}parameter>"
        self._syntax = tagged_calls.Syntax(
            key, read_key, (value_end,), self._invoke_end, (self._invoke, *self._group_ends)
        )
        opening, text_opening = (f'{key}{{}}"{attribute}>' for attribute in attributes)
        self._tags = Tags(opening, f"{value_end}\n", text_opening, f"{value_end}\n")

    def read_calls(self, reply: Reply, opening: str) -> Reading[None]:
        while (
            not (yield from reply.has_ended())
            and (yield from reply.expect(self._invoke, *self._group_ends)) == self._invoke
        ):
            reply.begin_call((yield from reply.read_name('">'))[0])
            yield from tagged_calls.read_arguments(reply, self._syntax)
            reply.end_call()

    def write(self, calls: Sequence[Call]) -> str:
        bodies = (
            f'{self._invoke}{call["name"]}">\n{tagged_calls.written(call, self._tags)}{self._invoke_end}'
            for call in calls
        )
        return "\n".join([self.openings[0], *bodies, self._group_ends[0]])

    def strict_calls(self, name: str, is_prefix: bool) -> list[StrictCall]:
        return [StrictCall(re.escape(f'{self._invoke}{name}">'), "\n", self._invoke_end, self._tags)]
