"""A container's limit counts."""

import pytest
import torch

from tilewave.runtime import memory

V2 = {"memory.max": 1000, "memory.current": 900, "memory.stat": "anon 600\nactive_file 100\ninactive_file 200"}
V1 = {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 700, "memory.stat": "total_inactive_file 100"}


@pytest.mark.parametrize(
    ("memberships", "folders"),
    [
        ("0::/", {".": V2}),
        ("0::/pod/app", {"pod": V2, "pod/app": V2 | {"memory.max": "max"}}),
        ("0::/pod/app", {"pod": V2 | {"memory.max": 5000}, "pod/app": V2}),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a", {"memory": V1}),  # which is mounted as the root
    ],
)
def test_the_tightest_limit_holds(memberships, folders, tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text(memberships)
    for folder, files in folders.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, contents in files.items():
            (tmp_path / folder / name).write_text(f"{contents}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.available(torch.device("cpu")) == 400
