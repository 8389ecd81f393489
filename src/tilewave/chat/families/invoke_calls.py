"""Calls of the form <invoke name="NAME"><parameter name="KEY">VALUE</parameter></invoke>, within a tag for them all."""

import re
from collections.abc import Sequence

from tilewave.chat.families import tagged_calls
from tilewave.chat.families.family import Call, Family, StrictCall, Tags
from tilewave.chat.reader import Reading
from tilewave.chat.reply import Reply


def _read_key(reply: Reply) -> Reading[tuple[str, None]]:
    return (yield from reply.read_name('">'))[0], None


class Invoking(Family):
    def __init__(self, group: str, prefix: str = "") -> None:
        """`prefix` begins the names of the inner tags."""
        self.sign, self._group_end = f"<{group}>", f"</{group}>"
        self._invoke, self._invoke_end = f'<{prefix}invoke name="', f"</{prefix}invoke>"
        key, value_end = f'<{prefix}parameter name="', f"</{prefix}parameter>"
        self.openings, self.other_marks = (self.sign,), (*self.other_marks, self._group_end)
        self._syntax = tagged_calls.Syntax(
            key, _read_key, (value_end,), self._invoke_end, (self._invoke, self._group_end)
        )
        self._tags = Tags(*(f'{key}{{}}">', f"{value_end}\n") * 2)

    def read_calls(self, reply: Reply, opening: str) -> Reading[None]:
        while (
            not (yield from reply.has_ended())
            and (yield from reply.expect(self._invoke, self._group_end)) == self._invoke
        ):
            reply.begin_call((yield from reply.read_name('">'))[0])
            yield from tagged_calls.read_arguments(reply, self._syntax)
            reply.end_call()

    def write(self, calls: Sequence[Call]) -> str:
        bodies = (
            f'{self._invoke}{call["name"]}">\n{tagged_calls.written(call, self._tags)}{self._invoke_end}'
            for call in calls
        )
        return "\n".join([self.sign, *bodies, self._group_end])

    def strict_calls(self, name: str, is_prefix: bool) -> list[StrictCall]:
        return [StrictCall(re.escape(f'{self._invoke}{name}">'), "\n", self._invoke_end, self._tags)]
