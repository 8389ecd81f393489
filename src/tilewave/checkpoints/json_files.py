"""The JSON files in a model's folder."""

import json
from pathlib import Path
from typing import Any

from tilewave.errors import ModelError

MAX_JSON_BYTES = 2**26


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {MAX_JSON_BYTES} bytes")
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"{path} cannot be read: {getattr(error, 'strerror', error)}") from None


def read_object(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    if not isinstance(values := read_json(path), dict):
        raise ModelError(f"{path} must hold a JSON object")
    return values


def read_preprocessing(folder: Path) -> dict[str, Any]:
    """Newer releases of transformers keep it inside the processor's file."""
    nested = read_object(folder / "processor_config.json", required=False).get("image_processor")
    return nested if isinstance(nested, dict) else read_object(folder / "preprocessor_config.json", required=False)
