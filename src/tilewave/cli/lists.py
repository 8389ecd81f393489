"""Flags that take lists such as 0,1 and ranges such as 128-512*2."""

import re

from tilewave.errors import InvalidValueError

MAX_TESTS, MAX_NUMBER = 4096, 2**24

Lists = list[str] | None


def items_of(given: Lists) -> list[str]:
    return [item.strip() for text in given or [] for item in text.split(",")]


def numbers_of(flag: str, given: Lists, default: int, least: int = 0) -> list[int]:
    numbers: list[int] = []
    for item in items_of(given):
        found = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9})(?:([+*])(\d{1,9}))?)?", item)
        number, last, step = (int(found[1]), int(found[2] or found[1]), int(found[4] or 1)) if found else (1, 0, 0)
        times, plus = (step, 0) if found and found[3] == "*" else (1, step)
        if not least <= number <= last <= MAX_NUMBER or number * times + plus <= number:
            raise InvalidValueError(f"{flag} is {item!r}; give numbers from {least} to {MAX_NUMBER}, or a rising range")
        while number <= last and len(numbers) <= MAX_TESTS:
            numbers.append(number)
            number = number * times + plus
    return numbers or [default]
