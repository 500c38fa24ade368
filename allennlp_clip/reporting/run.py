"""Reads a step log back, as columns."""

import codecs
import json
import math
from array import array
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Deque, Dict, List, Optional

import numpy as np

from allennlp_clip.reporting.step_log import ERROR_NAME, LOG_NAME, LOG_VERSION


class ReportError(Exception):
    """A problem with the user's files, shown without a traceback."""


@dataclass
class PartTotals:
    steps: int = 0
    clipped: int = 0
    norm_max: float = 0.0
    threshold: Optional[float] = None
    moved: bool = False
    """Whether the threshold has ever changed."""
    recent_ratios: Deque[float] = field(default_factory=lambda: deque(maxlen=50))
    """Norm over threshold, on the last steps that had both."""


@dataclass
class Run:
    """One entry per step in each array. A missing number is NaN."""

    name: str
    step: np.ndarray
    norm: np.ndarray
    raw_norm: np.ndarray
    """The norm before the trainer's `grad_norm`, where that acted first."""
    threshold: np.ndarray
    clipped: np.ndarray
    skipped: np.ndarray
    largest: np.ndarray
    """Indices into `parameters`."""
    parameters: List[Optional[str]]
    parts: Dict[str, PartTotals]
    block: Dict[str, Any] = field(default_factory=dict)
    finished: bool = False
    error: Optional[str] = None

    @property
    def rule(self) -> Optional[str]:
        return str(self.block["type"]) if "type" in self.block else None

    @property
    def limits_norm(self) -> bool:
        """Whether `threshold` is a limit on `norm`, and not on single elements."""
        return self.rule != "value"


def read_run(given: str) -> Run:
    path = Path(given)
    try:
        log = _find_log(path)
        columns = _Columns()
        with open(log, encoding=_encoding(log), errors="replace") as file:
            for number, line in enumerate(file, 1):
                _read_line(columns, line, log, number)
        finished = log.with_name("metrics.json").is_file()
        error = log.with_name(ERROR_NAME)
        reason = error.read_text("utf-8", "replace").strip() if error.is_file() else None
    except OSError as failure:
        raise ReportError(f"Cannot read {failure.filename or path}: {failure.strerror}.") from None
    if not columns.step:
        raise ReportError(f"{log} is empty: the run has not finished a step.")
    return Run(
        given,
        step=np.asarray(columns.step),
        norm=np.asarray(columns.norm),
        raw_norm=np.asarray(columns.raw_norm),
        threshold=np.asarray(columns.threshold),
        clipped=np.asarray(columns.clipped, dtype=bool),
        skipped=np.asarray(columns.skipped, dtype=bool),
        largest=np.asarray(columns.largest),
        parameters=list(columns.parameters),
        parts=columns.parts,
        block=columns.block,
        finished=finished and reason is None,
        error=reason,
    )


def _find_log(path: Path) -> Path:
    if not path.exists():
        raise ReportError(f"{path} does not exist. Give the folder that followed `train -s`.")
    if not path.is_dir():
        return path
    if not (path / LOG_NAME).exists():
        raise ReportError(
            f"{path} has no {LOG_NAME}. A run writes one from its first step if its trainer has a "
            "gradient_clipper. To measure without clipping, use {type: 'monitor'}."
        )
    return path / LOG_NAME


def _encoding(log: Path) -> str:
    with open(log, "rb") as file:
        return "utf-16" if file.read(2) in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig"


def _read_line(columns: "_Columns", line: str, log: Path, number: int) -> None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        if line.isspace() or not line.endswith("\n"):  # Blank, or still being written.
            return
        raise ReportError(f"{log} is damaged: line {number} is not valid JSON.") from None
    try:
        if not isinstance(record, dict):
            raise ValueError("it is not a JSON object")
        version = _typed(record, "format_version", int) if "format_version" in record else 1
        if version > LOG_VERSION:
            raise ReportError(
                f"{log} has format_version {version} on line {number}, which is newer than the "
                f"{LOG_VERSION} that this allennlp_clip reads. Upgrade allennlp_clip."
            )
        columns.add(record)
    except KeyError as key:
        raise ReportError(f"{log} is damaged: line {number} has no {key}.") from None
    except (ValueError, OverflowError) as error:
        raise ReportError(f"{log} is damaged at line {number}: {error}.") from None


class _Columns:
    def __init__(self) -> None:
        self.step, self.largest = array("q"), array("i")
        self.norm, self.raw_norm, self.threshold = array("d"), array("d"), array("d")
        self.clipped, self.skipped = array("b"), array("b")
        self.parameters: Dict[Optional[str], int] = {}
        self.parts: Dict[str, PartTotals] = {}
        self.block: Dict[str, Any] = {}

    def add(self, record: Dict[str, Any]) -> None:
        step = _typed(record, "step", int)
        if self.step and step <= self.step[-1]:
            raise ValueError(f"step {step} comes after step {self.step[-1]}")
        self.step.append(step)
        self.norm.append(_size(record, "norm"))
        before = "norm_before_grad_norm"
        self.raw_norm.append(_size(record, before) if before in record else self.norm[-1])
        self.threshold.append(_size(record, "threshold"))
        self.clipped.append(_typed(record, "clipped", bool))
        self.skipped.append(_typed(record, "skipped", bool))
        name = None if record["largest"] is None else _typed(record, "largest", str)
        self.largest.append(self.parameters.setdefault(name, len(self.parameters)))
        if "clipper" in record:
            self.block = _typed(record, "clipper", dict)
        if "parts" in record:
            for part in _typed(record, "parts", dict):
                self._add_part(part, _typed(record["parts"], part, dict))

    def _add_part(self, name: str, figures: Dict[str, Any]) -> None:
        totals = self.parts.get(name) or self.parts.setdefault(name, PartTotals())
        totals.steps += 1
        totals.clipped += _typed(figures, "clipped", bool)
        norm, threshold = _size(figures, "norm"), _size(figures, "threshold")
        totals.norm_max = max(totals.norm_max, norm)
        if threshold > 0:
            totals.moved |= totals.threshold not in (None, threshold)
            totals.threshold = threshold
            if norm > 0:
                totals.recent_ratios.append(norm / threshold)


def _typed(record: Dict[str, Any], key: str, kind: type) -> Any:
    value = record[key]
    if type(value) is not kind:
        raise ValueError(
            f"'{key}' is {json.dumps(value)[:40]}, which is not of type {kind.__name__}"
        )
    return value


def _size(record: Dict[str, Any], key: str) -> float:
    value = record[key]
    if value is None:
        return math.nan
    if type(value) not in (float, int) or value < 0:
        raise ValueError(f"'{key}' is {json.dumps(value)[:40]}, and not a number ≥ 0 or null")
    return float(value) if value < math.inf else math.nan
