import atexit
import logging
import os
import sys

import pytest
import torch
from hypothesis import settings

from allennlp_clip.callbacks import rate_advice
from allennlp_clip.registry import HAS_ALLENNLP
from tests.support.checks import let_errors_through

atexit.unregister(rate_advice.say_all)  # Many tests leave their pipelines open.

if HAS_ALLENNLP:
    import tests.support.plugins  # noqa: F401
else:
    collect_ignore = ["frameworks/allennlp"]

let_errors_through()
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
    root.setLevel(logging.WARNING)  # Importing AllenNLP's command lowers it.
    yield
    root.handlers[:], root.level, sys.excepthook = handlers, level, hook
