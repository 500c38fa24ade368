import logging
import os
import re
import sys

import pytest
import torch
from hypothesis import settings

from allennlp_clip.registry import HAS_ALLENNLP

if HAS_ALLENNLP:
    import tests.support.plugins  # noqa: F401
else:
    collect_ignore = ["frameworks/allennlp"]

torch.set_num_threads(1)
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def restore_logging():
    """`allennlp train` replaces the process's log handlers."""
    root = logging.getLogger()
    handlers, level, hook = root.handlers[:], root.level, sys.excepthook
    yield
    root.handlers[:], root.level, sys.excepthook = handlers, level, hook


# The quick tier leaves out whatever starts a process, or loads a framework, a model or a plot.
SLOW_CALLS = {"on_ranks", "subprocess", "python", "importorskip", "compile"}
SLOW_NAMES = re.compile(
    "test_(core|study|plot|properties)|lightning|fabric|hugging|accelerate|deepspeed"
    "|allennlp|eight_bit|two_ranks"
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the quick tier")


def pytest_collection_modifyitems(config, items):
    def is_slow(item):
        return SLOW_NAMES.search(item.nodeid) or SLOW_CALLS & set(item.function.__code__.co_names)

    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=list(filter(is_slow, items)))
        items[:] = [item for item in items if not is_slow(item)]
