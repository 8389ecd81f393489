"""What the schemas of the files that people write have in common."""

from pydantic import BaseModel, ConfigDict, ValidationError


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


def in_words(error: Exception) -> str:
    """One line. Of several faults it gives the first, with the keys that lead to it, and counts places from 1."""
    if not isinstance(error, ValidationError):
        return str(error)
    fault = error.errors()[0]
    place = " ".join(str(key + 1) if isinstance(key, int) else key for key in fault["loc"])
    return ": ".join(filter(None, [place, fault["msg"].removeprefix("Value error, ")]))
