"""`tilewave perplexity`."""

import math
from pathlib import Path
from typing import Annotated

from typer import Option

from tilewave.cli import flags
from tilewave.cli.output import tracked
from tilewave.tools import files

MAX_BYTES = 2**26


def command(
    where: flags.DeviceFlags,
    model: flags.Source,
    file: Annotated[Path, Option("-f", "--file", help="The text; - is standard input.")],
    context: Annotated[int, Option("-c", "--ctx-size", min=8, help="Tokens in a chunk.")] = 512,
    most: Annotated[int, Option("--chunks", min=-1, help="Most chunks to score; -1 or 0 for all.")] = -1,
    k_format: flags.KFormat = None,
    v_format: flags.VFormat = None,
    threads: flags.Threads = None,
    _flash: flags.Flash = flags.FlashAttention.on,
) -> None:
    """Score a text as llama-perplexity does. With -ctk or -ctv, also give the KL divergence from a plain KV cache."""
    text = files.read_text(file, MAX_BYTES).removesuffix("\n")  # as llama.cpp does
    options = where.options(threads, k_format=k_format, v_format=v_format)
    from tilewave.tools.perplexity import Scorer, mean_and_error

    scorer = Scorer(model, options)
    chunks = scorer.chunks(text, context, most if most > 0 else None)
    scores = list(tracked(scorer.scores(chunks), "Scored", len(chunks)))

    mean, error = mean_and_error([chunk.surprise for chunk in scores])
    print(f"{sum(len(chunk.surprise) for chunk in scores)} tokens scored, in {len(chunks)} chunks of {context}")
    print(f"Final estimate: PPL = {math.exp(mean):.4f} +/- {math.exp(mean) * error:.5f}")
    if divergences := [chunk.divergence for chunk in scores if chunk.divergence is not None]:
        print("Mean KLD: {:.6f} +/- {:.6f}".format(*mean_and_error(divergences)))
