"""It is a module of its own so that a worker process can import it."""

import time

from twinfer.service.examples import running_sum


class SlowToRead:
    """A model source that heeds no deadline, and leaves the GIL free as a long kernel does."""

    def read(self):
        time.sleep(3)
        return running_sum()
