"""Llama 3.1 to 3.3: the whole reply is {"name": ..., "parameters": ...}, perhaps after <|python_tag|>."""

from collections.abc import Collection, Sequence

from tilewave.chat.families import json_calls
from tilewave.chat.families.family import Call, Family, StrictCall
from tilewave.chat.reader import MalformedError, Reading
from tilewave.chat.reply import Reply


class Llama3(Family):
    name, sign = "Llama 3", "Environment: ipython"
    openings = ()
    first_openings = ("{",)

    def call_starts(self, names: Collection[str]) -> Sequence[str]:
        return [f'{{"name": {json_calls.dumps(name)}, "parameters"' for name in names]

    def read_calls(self, reply: Reply, opening: str) -> Reading[None]:
        while True:
            yield from json_calls.read_named(reply, is_bare=True)
            has_ended = yield from reply.has_ended()
            if not has_ended and not (yield from reply.peek(";", "{")):
                raise MalformedError
            reply.end_call()
            if has_ended:
                return
            if (yield from reply.expect(";", "{")) == ";":
                yield from reply.expect("{")

    def write(self, calls: Sequence[Call]) -> str:
        return "; ".join(json_calls.named(calls, "parameters"))

    def strict_calls(self, name: str, is_prefix: bool) -> list[StrictCall]:
        return [json_calls.strict_named(name, "parameters")]
