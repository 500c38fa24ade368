"""Keeps the text of batches that spiked, and ranks the examples in them."""

import hashlib
import logging
import math
from pathlib import Path
from typing import Any, Dict, List, Optional, Sequence

from allennlp_clip.runlog import files
from allennlp_clip.runlog.step_log import StepLog

logger = logging.getLogger(__name__)

MOST_EXAMPLES = 1024
"""For one step."""

_LONGEST_TEXT = 400
_MOST_BYTES = 4_000_000
_WORST = 10.0  # The severity of a non-finite step.


class ExampleLog(StepLog):
    """When the file outgrows its limit, the mildest spikes make room."""

    def add(self, step: int, ratio: Optional[float], texts: Sequence[str]) -> None:
        """`ratio` is the norm over the usual one, and `None` where the step was not finite."""
        self.write({"step": step, "ratio": ratio, "examples": list(texts[:MOST_EXAMPLES])})
        try:
            if self.path.stat().st_size > _MOST_BYTES:
                self._keep_worst()
        except (OSError, files.ReportError) as error:
            logger.warning("Cannot shorten %s (%s).", self.path, error)

    def _keep_worst(self) -> None:
        kept, size = [], 0
        for record in sorted(read(self.path), key=severity, reverse=True):
            size += len(files.encode(record))
            if size <= _MOST_BYTES // 2:
                kept.append(record)
        self.close()
        files.replace(self.path, sorted(kept, key=lambda record: record["step"]))


def shortened(text: str) -> str:
    """Its start and end, with a digest that keeps two long texts apart."""
    if len(text) <= _LONGEST_TEXT:
        return text
    digest = hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()[:8]
    return f"{text[: _LONGEST_TEXT - 100]} […{digest}…] {text[-86:]}"


def read(path: Path) -> List[Dict[str, Any]]:
    records = (entry.record for entry in files.entries(path))
    return [
        record
        for record in records
        if isinstance(record, dict)
        and isinstance(record.get("step"), (int, float))
        and isinstance(record.get("ratio"), (int, float, type(None)))
        and isinstance(record.get("examples"), list)
    ]


def severity(record: Dict[str, Any]) -> float:
    ratio = record.get("ratio")
    return _WORST if ratio is None else min(math.log(max(ratio, 1.0)), _WORST) + 0.01
