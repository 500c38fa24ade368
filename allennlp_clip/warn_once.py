"""Logs each kind of warning only the first time that it comes up."""

import logging
from typing import Any, Set


class WarnOnce:
    """Logs a warning once for each topic. Call it as `logger.warning`, with the topic first."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self.topics: Set[str] = set()
        """The topics that have been logged. Discard one to let it be logged again."""

    def __call__(self, topic: str, message: str, *args: Any) -> None:
        if topic not in self.topics:
            self.topics.add(topic)
            self._logger.warning(message, *args)
