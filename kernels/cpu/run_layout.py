"""The memory through which the threads of one run coordinate, as the thread pool and the replay loop both see it.

It is a row of cache lines, each of eight 64-bit words, all zero at first:

    line 0       SEATS and STOPPED, which every thread reads
    line 1       the time at which the caller last looked at the clock
    for each step:
        a line for each range of its units, with the number claimed
        a line with the number done and, in a timed run, the time at which the last was
"""

SEATS = 0
"""This many threads may work on the run. The caller has seat 0, and a helper in a seat past the last must leave."""
STOPPED = 1
"""Once this is set, units are counted as done without being computed."""
CHECKED_AT = 8
HEADER_LINES = 2

STEP_FIELDS = 4
"""A step is listed as its function, its count of units, and the addresses of its slots and its arguments."""
PAUSE_NANOSECONDS = 20_000_000
"""The caller returns to Python at the first step after this long, to see whether the run should stop."""
