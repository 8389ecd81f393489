"""`tilewave models`."""

import json
import warnings
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tilewave.cli import flags
from tilewave.cli.output import note, table
from tilewave.errors import TilewaveError

if TYPE_CHECKING:
    from tilewave.loading.catalog import LocalModel
    from tilewave.loading.options import LoadOptions

FORMAT = {"format": "tilewave-models", "version": 1}


def command(
    where: flags.DeviceFlags,
    folder: flags.ModelsFolder = None,
    as_json: Annotated[bool, Option("--json")] = False,
) -> None:
    """List the models on this machine, and whether each fits in the memory that is free."""
    options = where.options()
    from tilewave.loading import catalog

    device = options.chosen_device()
    with warnings.catch_warnings(action="ignore"):
        rows = [_row(model, options) for model in catalog.scan(folder).values()]
    if as_json:
        print(json.dumps(FORMAT | {"device": str(device), "models": rows}, indent=1))
    elif rows:
        cells = (
            [row["name"], f"{row['bytes'] / 2**30:.2f} GiB", row["architecture"] or "-", row["fits"] or "unusable"]
            for row in rows
        )
        print(table(["model", "size", "architecture", f"fits on {device}"], cells))
        for row in (row for row in rows if row["error"]):
            note(f"{row['name']}: {row['error']}")
    else:
        note(f"There are no models here yet. This fetches a small one: tilewave run {flags.EXAMPLE}")


def _row(model: "LocalModel", options: "LoadOptions") -> dict[str, Any]:
    from tilewave.loading import estimates

    row = {"name": model.name, "path": str(model.path), "bytes": model.size, "architecture": None, "fits": None}
    try:
        checkpoint = model.open(options.mmap)
        row["architecture"] = str(checkpoint.settings.get("model_type"))
        return row | {"fits": estimates.fits(checkpoint, options), "error": None}
    except TilewaveError as error:
        return row | {"error": str(error)}
