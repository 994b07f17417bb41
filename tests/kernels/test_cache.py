"""The kernel cache on disk stays within its limit, and forgets what was used longest ago."""

import os
import subprocess
import sys

import pytest

from twinfer.kernels import cache
from twinfer.kernels.backend import BackendError

BLOCK = 4096
CONTENT = bytes(BLOCK - 32)


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("TWINFER_CACHE", str(tmp_path))
    monkeypatch.setenv(cache.LIMIT_VARIABLE, str(10 * BLOCK))
    return tmp_path


def keep(folder, numbers, kind="cpu"):
    for n in numbers:
        cache.keep(kind, cache.key(n), CONTENT)
        os.utime(folder / kind / cache.key(n), (n, n))


def find_present(numbers, kind="cpu"):
    return [n for n in numbers if cache.fetch(kind, cache.key(n)) == CONTENT]


def test_the_least_recently_used_entries_of_any_kind_go_first(folder):
    keep(folder, range(2), "opencl")
    keep(folder, range(2, 10))
    assert find_present([0], "opencl") == [0]
    keep(folder, [10])
    assert find_present(range(2), "opencl") == [0]
    assert find_present(range(11)) == [4, 5, 6, 7, 8, 9, 10]


def test_other_files_are_left_alone(folder):
    others = [folder / "models" / cache.key(0), folder / "cpu" / "notes.txt"]
    for path in others:
        path.parent.mkdir()
        path.write_bytes(bytes(20 * BLOCK))
        os.utime(path, (0, 0))
    keep(folder, range(1, 30))
    assert all(path.exists() for path in others)
    assert 7 <= len(find_present(range(30))) <= 10


@pytest.mark.parametrize("total", [None, b"", b"\xff" * 50])
def test_a_cache_with_no_sound_total_is_counted_again(folder, monkeypatch, total):
    keep(folder, range(10))
    ledger = folder / "kernel-bytes"
    ledger.unlink() if total is None else ledger.write_bytes(total)
    monkeypatch.setenv(cache.LIMIT_VARIABLE, str(5 * BLOCK))
    keep(folder, [10])
    assert find_present(range(11)) == [7, 8, 9, 10]


def test_a_limit_of_zero_stores_nothing(folder, monkeypatch):
    monkeypatch.setenv(cache.LIMIT_VARIABLE, "0")
    cache.keep("cpu", cache.key(0), CONTENT)
    assert not list(folder.iterdir())


def test_a_bad_limit_is_named(folder, monkeypatch):
    monkeypatch.setenv(cache.LIMIT_VARIABLE, "2GB")
    with pytest.raises(BackendError, match=r"TWINFER_MAX_CACHE_BYTES.*2GB"):
        cache.keep("cpu", cache.key(0), CONTENT)


def test_processes_share_one_limit_and_never_read_a_wrong_entry(folder):
    script = """
import sys
from twinfer.kernels import cache
print(flush=True)
sys.stdin.read()
for n in range(300):
    name = cache.key(n % 40)
    assert cache.fetch("cpu", name) in (None, name.encode() * 60)
    cache.keep("cpu", name, name.encode() * 60)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(3)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert 0 < len(list((folder / "cpu").iterdir())) <= 10
