"""Plans that serve many lengths."""

from pathlib import Path

import pytest
from support import python

pytest.importorskip("triton")


@pytest.mark.parametrize("target", ["sm_90", "gfx1151"])
def test_new_lengths_launch_what_planning_would_and_seldom_plan(target):
    result = python(Path(__file__).with_name("new_lengths.py"), target, 300)
    assert result.returncode == 0, result.stderr
    planned = {kind: int(count) for kind, _, count in map(str.split, result.stdout.splitlines())}
    assert max(planned[kind] for kind in ("growing", "masked", "writes", "rotations", "merges")) <= 12
    assert max(planned[kind] for kind in ("prompts", "batches", "quantized_batches")) <= 60
