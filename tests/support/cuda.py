import warnings
from contextlib import contextmanager, nullcontext

import torch

from tests.support import pretend

HAS_GPU = torch.cuda.is_available()


@contextmanager
def gpus():
    """Real ones where there are any, and otherwise pretend ones."""
    with nullcontext() if HAS_GPU else pretend.pretend_devices():
        yield


@contextmanager
def syncs():
    """Yields a list that then has an entry for each time that the host waited for the GPU."""
    found = []
    if not HAS_GPU:
        pretend.waits.clear()
        yield found
        found += pretend.waits
        return
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield found
    finally:
        torch.cuda.set_sync_debug_mode("default")
    found += [each for each in caught if "called a synchronizing" in str(each.message)]
