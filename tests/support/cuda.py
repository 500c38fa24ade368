import warnings
from contextlib import contextmanager

import torch


@contextmanager
def syncs():
    """Yields a list that then has an entry for each time that the host waited for the GPU."""
    found = []
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield found
    finally:
        torch.cuda.set_sync_debug_mode("default")
    found += [each for each in caught if "called a synchronizing" in str(each.message)]
