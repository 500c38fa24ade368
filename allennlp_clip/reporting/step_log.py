"""Writes `gradient_clipping.jsonl`. No failure here may stop training."""

import json
import logging
import math
import os
import re
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Deque, Dict, Optional

from allennlp_clip.results import ClipResult

logger = logging.getLogger(__name__)

LOG_NAME = "gradient_clipping.jsonl"
ERROR_NAME = "gradient_clipping_error.txt"
LOG_VERSION = 1

_STEP = re.compile(rb'"step":\s*(\d+)')
_BACKLOG = 10_000  # Lines held back while the log cannot be written.
_RETRY_EVERY = 100
_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


class StepLog:
    def __init__(self, folder: Path, settings: Dict[str, Any]) -> None:
        self._path = folder / LOG_NAME
        self._settings = json.loads(json.dumps(settings), parse_constant=str)
        self._file: Optional[BinaryIO] = None
        self._first_step: Optional[int] = None
        self._trimmed = False
        self._failing = False
        self._pending: Deque[bytes] = deque(maxlen=_BACKLOG)

    def write(
        self, step: int, epoch: int, result: ClipResult, norm_before: Optional[float]
    ) -> None:
        record: Dict[str, Any] = {
            "step": step,
            "epoch": epoch,
            **_figures(result.norm, result.threshold, result.clipped),
            "skipped": result.skipped,
            "largest": result.largest,
            "format_version": LOG_VERSION,
        }
        if norm_before is not None:
            record["norm_before_grad_norm"] = _finite(norm_before)
        if result.parts:
            record["parts"] = {name: _figures(*part) for name, part in result.parts.items()}
        if self._first_step is None:
            self._first_step = step
            record["clipper"] = self._settings
        self._pending.append(_encode(record).encode() + b"\n")
        if not self._failing or step % _RETRY_EVERY == 0:
            self._flush()

    def close(self, error: Optional[BaseException]) -> None:
        """Leaves the reason why training stopped beside the log, for `clip-report`."""
        if self._pending:
            self._flush()
        if self._pending:
            logger.warning("%s lacks its last steps, which could not be written.", self._path)
        self._drop_file()
        if error is not None:
            with suppress(OSError):
                reason = f"{type(error).__name__}: {error}".rstrip(": ") + "\n"
                self._path.with_name(ERROR_NAME).write_text(reason, "utf-8", "replace")

    def forget_error(self) -> None:
        with suppress(OSError):
            self._path.with_name(ERROR_NAME).unlink()

    def _flush(self) -> None:
        try:
            if self._file is None:
                if not self._trimmed and self._first_step is not None:
                    _cut_from(self._path, self._first_step)
                    self._trimmed = True
                self._file = open(self._path, "ab", buffering=0)  # noqa: SIM115
            _append_whole(self._file, b"".join(self._pending))
        except OSError as error:
            if not self._failing:
                logger.warning(
                    "Cannot write %s (%s). Training goes on, and up to %d steps are held back "
                    "until it can be written.",
                    self._path,
                    error,
                    _BACKLOG,
                )
            self._failing = True
            self._drop_file()
        else:
            self._failing = False
            self._pending.clear()

    def _drop_file(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
        self._file = None


def _figures(norm: float, threshold: Optional[float], clipped: bool) -> Dict[str, Any]:
    return {"norm": _finite(norm), "threshold": _finite(threshold), "clipped": bool(clipped)}


def _finite(value: Optional[float]) -> Optional[float]:
    return float(value) if value is not None and math.isfinite(value) else None


def _append_whole(file: BinaryIO, data: bytes) -> None:
    """A disk that fills up takes part of a line. That part is taken back."""
    written = 0
    try:
        while written < len(data):
            written += file.write(data[written:])
    except OSError:
        if written:
            file.truncate(os.fstat(file.fileno()).st_size - written)
        raise


def _cut_from(path: Path, step: int) -> None:
    """Drops the steps that a resumed run is about to repeat, and a line torn by the kill."""
    if not path.is_file():
        return
    with open(path, "r+b") as file:
        kept, ended = 0, True
        for line in file:
            found = _STEP.search(line)
            if (found and int(found[1]) >= step) or not (line.endswith(b"\n") or _parses(line)):
                break
            kept, ended = kept + len(line), line.endswith(b"\n")
        file.seek(kept)
        file.truncate()
        if not ended:
            file.write(b"\n")


def _parses(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
