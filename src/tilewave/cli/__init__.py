"""The `tilewave` command. Each module parses one command's flags and prints; PyTorch is imported only when needed."""

import io
import sys
import warnings
from typing import Annotated

import typer

from tilewave import __version__
from tilewave.cli import audit, bench, bench_ops, check, compare, doctor, run, sweep
from tilewave.cli.output import note
from tilewave.errors import TilewaveError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("run")(run.command)
app.command("bench")(bench.command)
app.command("bench-ops")(bench_ops.command)
app.command("compare")(compare.command)
app.command("sweep")(sweep.command)
app.command("check")(check.command)
app.command("audit")(audit.command)
app.command("doctor")(doctor.command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tilewave {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Attention, RoPE and quantized kernels for LLM inference.

    Exit status: 0 for success, 1 for a finding, 2 for bad usage or unreadable input.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack characters that a file or model has
    warnings.showwarning = lambda message, *args, **kwargs: note(f"tilewave: {message}")
    try:
        app(prog_name="tilewave")
    except TilewaveError as error:
        note(f"tilewave: {error}")
        sys.exit(2)
