"""Listens to the checks, as a user reads their warnings."""

import logging
import re
from contextlib import contextmanager


class Failed(logging.Handler):
    def __init__(self):
        super().__init__()
        self.messages = []

    def emit(self, record):
        self.messages.append(record.getMessage())

    @property
    def codes(self):
        return re.findall(r"ignore_checks: \['(\w+)'\]", " ".join(self.messages))

    @property
    def first_step(self):
        return int(re.match(r"Step (\d+)", self.messages[0])[1])


@contextmanager
def failed_checks():
    failed, logger = Failed(), logging.getLogger("allennlp_clip.callbacks.checks.runner")
    logger.addHandler(failed)
    try:
        yield failed
    finally:
        logger.removeHandler(failed)


class _Reraise(logging.Handler):
    def emit(self, record):
        if record.exc_info:
            raise record.exc_info[1]


def let_errors_through():
    """A check's own error is hidden from a user's run. A test must see it."""
    logger = logging.getLogger("allennlp_clip.callbacks.checks.runner")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(_Reraise())
