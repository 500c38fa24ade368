"""Keeps the text of batches that spiked, and ranks the examples in them."""

import hashlib
import logging
import math
import random
import statistics
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator, List, Optional, Sequence, Set

import numpy as np
import torch

from allennlp_clip.reporting import files
from allennlp_clip.reporting.step_log import StepLog

logger = logging.getLogger(__name__)

MOST_EXAMPLES = 1024
"""For one step."""

_LONGEST_TEXT = 400
_MOST_BYTES = 4_000_000
_STRONG = 5  # Times the usual norm.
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
        for record in sorted(read(self.path), key=_severity, reverse=True):
            size += len(files.encode(record))
            if size <= _MOST_BYTES // 2:
                kept.append(record)
        self.close()
        files.replace(self.path, sorted(kept, key=lambda record: record["step"]))


@contextmanager
def random_state_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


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


def suspects(records: Iterable[Dict[str, Any]], most: int = 50) -> List[Dict[str, Any]]:
    """
    Likeliest first. The example that accounts for most of the spikes leads, and those spikes then
    count for nothing else. So its batch-mates fall behind the other examples that recur.
    """
    severity: Dict[int, float] = {}
    steps_of: Dict[str, Set[int]] = {}
    for record in records:
        severity[int(record["step"])] = _severity(record)
        for text in record["examples"]:
            steps_of.setdefault(str(text), set()).add(int(record["step"]))

    def evidence(steps: Set[int]) -> float:
        return sum(severity[step] for step in steps)

    # One spike cannot tell a batch's examples apart, so recurring comes before anything else.
    ranked = sorted(steps_of, key=lambda text: (len(steps_of[text]) < 2, -evidence(steps_of[text])))
    candidates, unexplained = ranked[: 40 * most], set(severity)
    leaders: List[str] = []
    while len(leaders) < most:
        recurring = [text for text in candidates if len(steps_of[text] & unexplained) > 1]
        if not recurring:
            break
        leaders.append(max(recurring, key=lambda text: evidence(steps_of[text] & unexplained)))
        unexplained -= steps_of[leaders[-1]]
    rest = [text for text in ranked if text not in leaders]
    rest.sort(key=lambda text: -evidence(steps_of[text] & unexplained))

    def stands_out(text: str) -> bool:
        """Short or odd examples cause mild spikes in any healthy run."""
        usual = statistics.median_low(severity[step] for step in steps_of[text])
        return text in leaders and usual >= math.log(_STRONG)

    return [
        {"text": text, "steps": sorted(steps_of[text]), "stands_out": stands_out(text)}
        for text in (leaders + rest)[:most]
    ]


def _severity(record: Dict[str, Any]) -> float:
    ratio = record.get("ratio")
    return _WORST if ratio is None else min(math.log(max(ratio, 1.0)), _WORST) + 0.01
