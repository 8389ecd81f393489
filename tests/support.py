import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
VECTORS = Path(os.environ.get("TILEWAVE_VECTORS") or Path(__file__).with_name("vectors"))
LLAMA_CPP = Path(os.environ["TILEWAVE_LLAMA_CPP"]) if "TILEWAVE_LLAMA_CPP" in os.environ else None


def vector_cases(family):
    return json.loads((VECTORS / f"{family}.json").read_text())


@cache
def _archive(family):
    return np.load(VECTORS / f"{family}.npz")


def vector_arrays(case):
    archive = _archive(case["id"].split("_")[0])
    keys = [key for key in archive if key.startswith(case["id"] + ".")]
    return {key.split(".")[1]: torch.from_numpy(archive[key]).to(DEVICE) for key in keys}


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def zeros(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def randn(*shape, dtype=torch.float16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def assert_passes(case, backend):
    trial = case.build(DEVICE)
    assert trial.error(trial.run(backend)) <= trial.limit


def python(*arguments, stdin="", **environment):
    """Run Python as a user would: in a new process, without Triton's interpreter."""
    inherited = {
        name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "GITHUB_ACTIONS")
    }
    if "PYTHONPATH" in environment.keys() & inherited.keys():
        environment["PYTHONPATH"] += os.pathsep + inherited["PYTHONPATH"]
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, env=inherited | environment)


def tilewave(*arguments, **keywords):
    return python("-m", "tilewave", *arguments, **keywords)


def torchrun(*arguments, **keywords):
    return python("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, *arguments, **keywords)
