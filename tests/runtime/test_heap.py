"""Large blocks are reused without new pages, until the heap is trimmed."""

import platform
import subprocess
import sys

import pytest

SCRIPT = """
import psutil
from twinfer.runtime import heap

def measure():
    return psutil.Process().memory_info().rss >> 20

heap.reuse_large_blocks()
before = measure()
block = b"x" * (80 << 20)
del block
kept = measure()
heap.trim_heap()
print(kept - before, measure() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_a_large_block_is_kept_until_the_heap_is_trimmed():
    kept, trimmed = map(int, subprocess.check_output([sys.executable, "-c", SCRIPT]).split())
    assert kept > 70
    assert trimmed < 10
