"""Keeps a record of each batch that spiked: where it stood, its ids and, if asked, its text."""

import hashlib
import json
import math
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, Dict, List, Sequence

from allennlp_clip.storage.log import files
from allennlp_clip.storage.log.step_log import StepLog

MAX_EXAMPLES = 1024
"""The most examples that are kept for one step."""

_LONGEST_TEXT = 400
_MAX_BYTES = 4_000_000
_MAX_BYTES_A_STEP = _MAX_BYTES // 2 - 100_000  # So that the worst spike always stays.
_WORST = 10.0  # The severity of a non-finite step.


class ExampleLog(StepLog):
    """The file of spikes. When it outgrows its limit, the mildest ones make room."""

    most_held_back = 4

    def add(self, spike: Dict[str, Any], texts: Sequence[str], ids: Sequence[Any] = ()) -> None:
        """
        Writes one spike: its step, its place, its norm's `ratio` to the usual one, and its
        examples.
        """
        sizes = accumulate(len(files.encode(text)) + 1 for text in texts[:MAX_EXAMPLES])
        kept = [text for text, size in zip(texts, sizes) if size < _MAX_BYTES_A_STEP]
        ids = ids[: len(kept) if texts else MAX_EXAMPLES]
        known = {"ids": list(ids)} if any(identifier is not None for identifier in ids) else {}
        self.write({**spike, "examples": kept, **known})
        with suppress(OSError, files.ReportError):  # Writing has warned of it.
            if self.path.stat().st_size > _MAX_BYTES:
                self._keep_worst()

    def _keep_worst(self) -> None:
        kept, size = [], 0
        for record in sorted(read(self.path), key=severity, reverse=True):
            size += len(files.encode(record))
            if size <= _MAX_BYTES // 2:
                kept.append(record)
        self.close()
        files.replace(self.path, sorted(kept, key=lambda record: record["step"]))


def shortened(text: str) -> str:
    """Cuts a long text down to its start and end, with a digest that keeps two such apart."""
    if len(text) <= _LONGEST_TEXT:
        return text
    digest = hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()[:8]
    return f"{text[: _LONGEST_TEXT - 100]} […{digest}…] {text[-86:]}"


def read(path: Path) -> List[Dict[str, Any]]:
    """Returns the well-formed records in a file of spikes."""
    try:
        records = [entry.record for entry in files.entries(path)]
    except files.ReportError:  # A torn line costs only its own spike.
        lines = path.read_bytes().splitlines()
        records = [json.loads(line) for line in lines if files.is_record(line)]
    return [
        record
        for record in records
        if isinstance(record, dict)
        and isinstance(record.get("step"), (int, float))
        and isinstance(record.setdefault("ratio"), (int, float, type(None)))
        and isinstance(record.get("examples"), list)
        and isinstance(record.get("ids") or [], list)
    ]


def copied(path: Path, block: Dict[str, Any]) -> List[Dict[str, Any]]:
    """Returns the records for a run that goes on in another folder, under `block`."""
    return [
        record if block.get("log_examples") else {**record, "examples": []} for record in read(path)
    ]


def severity(record: Dict[str, Any]) -> float:
    """Scores a spike by the logarithm of its ratio. A step that was not finite scores highest."""
    ratio = record.get("ratio")
    return _WORST if ratio is None else min(math.log(max(ratio, 1.0)), _WORST) + 0.01
