"""The memory through which threads coordinate, as the thread pool and the replay loop both see it.

A run's control block is a row of cache lines, each of eight 64-bit words, which are zero at first:

    line 0       the words from SEATS to SCRATCH, which every thread reads
    for each step:
        a line for each range of its units, with the number claimed
        a line with the number done and, in a timed run, the time at which the last was

Each thread has a mailbox of two lines. An order in it is the address of a control block, with a seat in its high bits.
"""

SEATS = 0
"""This many threads work on the run. The caller has seat 0."""
STOPPED = 1
"""Once this is set, units are counted as done without being computed."""
STEPS, COUNT, TABLE, RANGES, TIMED, SCRATCH = range(2, 8)

STEP_FIELDS = 4
"""A step is listed as its function, its count of units, and the addresses of its slots and its arguments."""

ORDER = 0
"""The thread is to work on this, or on nothing if it is 0. It leaves a run as soon as the order changes."""
HELD = 8
"""The thread may be reading the control block of this order. It takes up no order that is not in both words."""
RESULT, NOW = 9, 10
MAILBOX_WORDS = 16
SEAT_SHIFT = 52

DONE, LEFT = 0, -1
"""These are the results of the replay loop. Any other is the size of the scratch memory that it lacks."""

PAUSE_NANOSECONDS = 20_000_000
"""The caller returns to Python at the first step after this long, to see whether the run should stop."""
LINGER_NANOSECONDS = 3_000_000
"""A helper waits this long for another order before it sleeps, since waking takes as long as a small model does."""
