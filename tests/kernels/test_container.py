import os

import pytest

from twinfer.kernels.container import usable_memory

GIB = 1 << 30


@pytest.mark.parametrize(
    ("membership", "files", "memory"),
    [
        ("0::/", {"memory.max": "max"}, 64 * GIB),
        ("0::/", {"memory.max": 128 * GIB}, 64 * GIB),
        ("0::/pod/app", {"pod/memory.max": GIB, "pod/app/memory.max": 2 * GIB}, GIB),
        ("5:memory:/docker/1\n3:cpu,cpuacct:/docker/1", {"memory/memory.limit_in_bytes": GIB}, GIB),
    ],
)
def test_memory_is_the_tightest_limit_of_the_cgroups(tmp_path, monkeypatch, membership, files, memory):
    contents = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 64, "SC_PAGE_SIZE": GIB}.get)
    assert usable_memory(tmp_path) == memory
