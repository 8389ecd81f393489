"""The `tilewave` command. Each module parses one command's flags and prints; PyTorch is imported only when needed."""

import atexit
import gc
import io
import os
import signal
import sys
import warnings
from typing import Annotated

import typer

from tilewave import __version__
from tilewave.cli import (
    audit,
    bench,
    bench_batched,
    bench_ops,
    check,
    compare,
    doctor,
    interrupts,
    models,
    perplexity,
    run,
    serve,
    sweep,
    tune,
)
from tilewave.cli.flags import WholeFlags, grouped
from tilewave.cli.output import note
from tilewave.errors import TilewaveError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("run", cls=WholeFlags)(grouped(run.command))
app.command("serve", cls=WholeFlags)(grouped(serve.command))
app.command("models", cls=WholeFlags)(grouped(models.command))
app.command("perplexity", cls=WholeFlags)(grouped(perplexity.command))
app.command("bench", cls=WholeFlags)(grouped(bench.command))
app.command("bench-batched", cls=WholeFlags)(grouped(bench_batched.command))
app.command("bench-ops")(bench_ops.command)
app.command("compare")(compare.command)
app.command("sweep")(sweep.command)
app.command("check")(check.command)
app.command("audit")(audit.command)
app.command("tune")(tune.command)
app.command("doctor")(doctor.command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tilewave {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """An LLM inference engine and server, on its own kernels.

    Exit status: 0 for success, 1 for a finding, 2 for bad usage or unreadable input.
    """


def _skip_last_collection() -> None:
    """But not beside Triton 3.9 or later, which would print all that is left as leaks."""
    triton = sys.modules.get("triton")
    if triton is None or triton.__version__.startswith(("3.6.", "3.7.", "3.8.")):
        gc.freeze()


def main() -> None:
    # Importing PyTorch makes millions of objects. Collecting less often, and not at exit, saves most of a second.
    gc.set_threshold(100_000)
    atexit.register(_skip_last_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack characters that a file or model has
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that a bad byte is refused with its line, by name
    warnings.showwarning = lambda message, *args, **kwargs: note(f"tilewave: {message}")
    try:
        try:
            app(prog_name="tilewave")
        finally:
            if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
                signal.signal(signal.SIGINT, interrupts.end_at_once)  # while Python ends
            sys.stdout.flush()
    except (TilewaveError, OSError) as error:  # such as a full disk
        note(f"tilewave: {error}")
        if isinstance(error, OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again as it exits
        sys.exit(2)
