"""Reads a step log back, as columns."""

import json
import math
from array import array
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Deque, Dict, Iterable, Iterator, List, Optional, Tuple

import numpy as np

from allennlp_clip.diagnosis.series import Series
from allennlp_clip.storage.log import files
from allennlp_clip.storage.log.files import LOG_NAME, LOG_VERSION, ReportError

_NUMBERS = (
    "norm",
    "raw_norm",
    "norm_after",
    "threshold",
    "part_threshold",
    "loss",
    "learning_rate",
)
_COLUMNS = {
    **dict.fromkeys(_NUMBERS, "d"),
    **dict.fromkeys(["update_ratio", "learning_rate_factor", "median_norm"], "f"),
    **dict.fromkeys(["clipped", "skipped", "is_scaled"], "b"),
    **{"step": "q", "epoch": "i", "largest": "i", "reason": "i"},
}

_OPTIONAL_SIZES = (
    *("threshold", "norm_after", "median_norm"),
    *("learning_rate", "learning_rate_factor", "update_ratio"),
)
_LONGEST_COURSE = 256
_EVENTS = {
    "framework",
    "optimizer_kind",
    "finds_its_own_rate",
    "limits_elements",
    "rollback",
    "mistakes",
    "peak_rate_in_force",
    "metric",
    "nonfinite_batches",
    "diverged_since",
    "layers",
    *("nonfinite_module", "nonfinite_pass", "nonfinite_cause"),
}


class NoStepsError(ReportError):
    """Raised when there is nothing to read, at least not yet."""


@dataclass
class PartTotals:
    """What the log says of one part, such as a layer, over the whole run."""

    steps: int = 0
    clipped: int = 0
    norm_max: float = 0.0
    threshold: Optional[float] = None
    moved: bool = False
    """Whether the threshold has ever changed."""
    recent_ratios: Deque[float] = field(default_factory=lambda: deque(maxlen=50))
    """Norm over threshold, on the last steps that had both."""
    course: List[Tuple[int, float]] = field(default_factory=list)
    """The norm on evenly spaced steps, for the plot."""
    spacing: int = 1

    def note(self, step: int, norm: float) -> None:
        """Keeps some of the part's norms, evenly spaced, for the plot."""
        if norm > 0 and (self.steps - 1) % self.spacing == 0:
            self.course.append((step, norm))
            if len(self.course) == _LONGEST_COURSE:
                self.course, self.spacing = self.course[::2], 2 * self.spacing


@dataclass
class LoggedSteps:
    """A step log, with one entry per step in each array. A missing number is NaN."""

    folder: Path
    step: np.ndarray
    epoch: np.ndarray
    norm: np.ndarray
    raw_norm: np.ndarray
    """The norm before the trainer's `grad_norm`, where that acted first."""
    norm_after: np.ndarray
    threshold: np.ndarray
    part_threshold: np.ndarray
    """The highest threshold of any part."""
    loss: np.ndarray
    """The loss, which is infinite where it was not finite."""
    learning_rate: np.ndarray
    learning_rate_factor: np.ndarray
    update_ratio: np.ndarray
    median_norm: np.ndarray
    clipped: np.ndarray
    skipped: np.ndarray
    is_scaled: np.ndarray
    largest: np.ndarray
    reason: np.ndarray
    """`largest` and `reason` hold indices into `words`."""
    words: List[Optional[str]]
    parts: Dict[str, PartTotals]
    blocks: Dict[int, Dict[str, Any]]
    """Each block, by the step at which a process began to use it."""
    holes: List[int]
    """The lines on which a crash left NUL bytes."""
    events: Dict[int, Dict[str, Any]]
    """The rare keys of a line, by step: its optimizer, roll-back, metric or non-finite batches."""

    def series(self, values: np.ndarray) -> Series:
        """Returns one of the columns, without the steps that lack it."""
        known = ~np.isnan(values)
        return Series(self.step, values) if known.all() else Series(self.step[known], values[known])

    @property
    def rate_in_force(self) -> Series:
        """The learning rate with any factor of ours applied."""
        factors = np.where(np.isnan(self.learning_rate_factor), 1, self.learning_rate_factor)
        return self.series(self.learning_rate * factors)

    @property
    def lowered_peak(self) -> Optional[float]:
        """The peak of the schedule that was in force at the end, if that had been lowered."""
        taken = ~self.skipped & (self.learning_rate_factor > 0)
        factors = self.learning_rate_factor[taken]
        if not len(factors) or factors[-1] >= 1:
            return None
        stated = list(self.noted("peak_rate_in_force").values())
        if stated and type(stated[-1]) in (int, float):
            return stated[-1]
        return float(f"{self.series(self.learning_rate).values.max(initial=0) * factors[-1]:.2g}")

    def noted(self, key: str) -> Dict[int, Any]:
        """Returns the values of one of the log's rare keys, by step."""
        return {step: event[key] for step, event in self.events.items() if key in event}

    def noted_objects(self, key: str) -> Dict[int, Dict[str, Any]]:
        """Returns those of a rare key's values that are JSON objects, by step."""
        return {step: value for step, value in self.noted(key).items() if type(value) is dict}

    @property
    def rollbacks(self) -> Dict[int, Dict[str, Any]]:
        """The roll-backs that were not undone, by their step."""
        kept: Dict[int, Dict[str, Any]] = {}
        for step, move in self.noted_objects("rollback").items():
            if isinstance(move.get("steps_lost"), int) and move["steps_lost"] < 0:
                kept.pop(move.get("to_step", step), None)
            else:
                kept[step] = move
        return kept

    @property
    def has_stood(self) -> np.ndarray:
        """For each step, whether it is part of the run still, and has not been rolled back."""
        has_stood = np.ones(len(self.step), bool)
        for step, move in self.rollbacks.items():
            first = move.get("to_step")
            if isinstance(first, int):
                has_stood[slice(*self.step.searchsorted([first, step], "right"))] = False
        return has_stood

    @property
    def mistakes(self) -> Dict[str, Tuple[int, str, str]]:
        """The first step, the evidence and the fix of each check that has failed, by its code."""
        found: Dict[str, Tuple[int, str, str]] = {}
        for step, failed in self.noted_objects("mistakes").items():
            for code, mistake in failed.items():
                if type(mistake) is dict:
                    texts = str(mistake.get("evidence")), str(mistake.get("fix"))
                    found.setdefault(code, (step, *texts))
        return found

    @property
    def block(self) -> Dict[str, Any]:
        """The last block that the run used."""
        return self.blocks[max(self.blocks)] if self.blocks else {}

    @property
    def rule(self) -> Optional[str]:
        """That block's `type`."""
        return str(self.block["type"]) if "type" in self.block else None

    def because(self, *reasons: Optional[str]) -> np.ndarray:
        """Returns, for each step, whether its `reason` is one of these."""
        return np.isin(self.reason, [i for i, word in enumerate(self.words) if word in reasons])


def rules_in(block: Any) -> Iterator[Dict[str, Any]]:
    """Yields a block, and all that are nested in it."""
    if isinstance(block, dict) and "type" in block:
        yield block
    if isinstance(block, (dict, list)):
        for inner in block.values() if isinstance(block, dict) else block:
            yield from rules_in(inner)


class LogReader:
    """Reads a step log again and again, and parses only the lines that are new."""

    def __init__(self, given: str) -> None:
        self._given = given
        self._start_over()

    def read(self) -> LoggedSteps:
        """Returns the log as it now is."""
        path = Path(self._given)
        try:
            log = _find_log(path)
            if files.is_as_written(log):
                self._add(log, files.lines(log, self._new_lines(log), self._lines + 1))
            else:
                self._start_over()
                self._add(log, files.entries(log))
        except OSError as failure:
            self._start_over()
            raise ReportError(
                f"Cannot read {failure.filename or path}: {failure.strerror}."
            ) from None
        except ReportError:
            self._start_over()
            raise
        if not self._columns["step"]:
            raise NoStepsError(f"{log} is empty: the run has not finished a step.")
        columns: Dict[str, Any] = {
            key: np.array(values, dtype=bool if values.typecode == "b" else None)
            for key, values in self._columns.items()
        }
        return LoggedSteps(
            folder=log.parent,
            words=list(self._words),
            parts=self._parts,
            blocks=self._blocks,
            holes=self._holes,
            events=self._events,
            **columns,
        )

    def _start_over(self) -> None:
        self._columns: Dict[str, Any] = {key: array(code) for key, code in _COLUMNS.items()}
        self._words: Dict[Optional[str], int] = {}
        self._parts: Dict[str, PartTotals] = {}
        self._blocks: Dict[int, Dict[str, Any]] = {}
        self._holes: List[int] = []
        self._events: Dict[int, Dict[str, Any]] = {}
        self._offset = 0
        self._lines = 0
        self._last_line = b""

    def _new_lines(self, log: Path) -> Iterator[str]:
        """Yields the whole lines that have been written since the last read."""
        with open(log, "rb") as file:
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:  # A resume has cut the file.
                self._start_over()
                file.seek(0)
            for line in files.bounded_lines(file, log):
                if not line.endswith(b"\n") and not files.is_record(line.rpartition(b"\0")[2]):
                    return  # Still being written.
                self._offset += len(line)
                self._lines += 1
                self._last_line = line
                yield line.decode("utf-8", "replace")

    def _add(self, log: Path, entries: Iterable[files.Entry]) -> None:
        """Adds records to the columns, and names the line of any that is damaged."""
        for number, record in entries:
            if record is files.HOLE:
                self._holes.append(number)
                continue
            try:
                if not isinstance(record, dict):
                    raise ValueError("it is not a JSON object. For an array, run `jq -c '.[]'`")
                version = _whole(record, "format_version", 1)
                if version > LOG_VERSION:
                    raise ReportError(
                        f"{log} has format_version {version} on line {number}, which is newer than "
                        f"the {LOG_VERSION} that this allennlp_clip reads. Upgrade allennlp_clip."
                    )
                self._add_record(record)
            except KeyError as key:
                raise ReportError(f"{log} is damaged: line {number} has no {key}.") from None
            except (ValueError, OverflowError) as error:
                raise ReportError(f"{log} is damaged at line {number}: {error}.") from None

    def _add_record(self, record: Dict[str, Any]) -> None:
        """Checks one step's values, and appends them to the columns."""
        columns = self._columns
        step = _whole(record, "step")
        if columns["step"] and step <= columns["step"][-1]:
            raise ValueError(f"step {step} comes after step {columns['step'][-1]}")
        columns["step"].append(step)
        columns["epoch"].append(_whole(record, "epoch", 0))
        norm = _size(record["norm"], "norm")
        before = _size(record.get("norm_before_grad_norm"), "norm_before_grad_norm")
        columns["norm"].append(norm)
        columns["raw_norm"].append(norm if math.isnan(before) else before)
        for key in _OPTIONAL_SIZES:
            columns[key].append(_size(record.get(key), key))
        for key in ("clipped", "skipped"):
            columns[key].append(_typed(record[key], key, bool))
        columns["is_scaled"].append(_is_given(record.get("loss_scale")))
        for key in ("largest", "reason"):
            word = None if record.get(key) is None else _typed(record[key], key, str)
            columns[key].append(self._words.setdefault(word, len(self._words)))
        loss = record.get("loss")
        unknown = math.inf if record.get("reason") == "nonfinite_loss" else math.nan
        columns["loss"].append(unknown if loss is None else _typed(loss, "loss", float, int))
        if not _EVENTS.isdisjoint(record):
            self._events[step] = {k: record[k] for k in _EVENTS if _is_given(record.get(k))}
        if _is_given(record.get("clipper")):
            self._blocks[step] = _typed(record["clipper"], "clipper", dict)
        parts = _typed(record["parts"], "parts", dict) if _is_given(record.get("parts")) else {}
        columns["part_threshold"].append(self._add_parts(step, parts) if parts else math.nan)

    def _add_parts(self, step: int, parts: Dict[str, Any]) -> float:
        """Adds a step to the totals of its parts, and returns their highest threshold."""
        thresholds = []
        for name, values in parts.items():
            _typed(values, name, dict)
            totals = self._parts.get(name) or self._parts.setdefault(name, PartTotals())
            totals.steps += 1
            totals.clipped += _typed(values["clipped"], "clipped", bool)
            norm, threshold = (_size(values.get(key), key) for key in ("norm", "threshold"))
            totals.norm_max = max(totals.norm_max, norm)
            totals.note(step, norm)
            if threshold > 0:
                totals.moved |= totals.threshold not in (None, threshold)
                totals.threshold = threshold
                thresholds.append(threshold)
                if norm > 0:
                    totals.recent_ratios.append(norm / threshold)
        return max(thresholds, default=math.nan)


def _find_log(path: Path) -> Path:
    if not path.exists():
        raise NoStepsError(f"{path} does not exist. Give the folder that a run wrote to.")
    log = files.find(path / LOG_NAME) if path.is_dir() else path
    if log is None:
        raise NoStepsError(
            f"{path} has no {LOG_NAME}, and no files of Hugging Face, Lightning, TensorBoard, W&B, "
            "MLflow or AllenNLP. Give the folder that a run wrote to."
        )
    return log


def _is_given(value: Any) -> bool:
    """
    Returns whether a key has a value. pandas fills the keys that a line lacks with null or NaN.
    """
    return value is not None and value == value


def _typed(value: Any, key: str, *kinds: type) -> Any:
    if type(value) not in kinds:
        shown = json.dumps(value)[:40]
        raise ValueError(f"'{key}' is {shown}, which is not of type {kinds[0].__name__}")
    return value


def _whole(record: Dict[str, Any], key: str, default: Optional[int] = None) -> int:
    value = record[key] if default is None else record.get(key)
    if type(value) is float and value.is_integer():
        return int(value)
    return default if default is not None and not _is_given(value) else _typed(value, key, int)


def _size(value: Any, key: str) -> float:
    if value is None:
        return math.nan
    if type(value) not in (float, int) or value < 0:
        raise ValueError(f"'{key}' is {json.dumps(value)[:40]}, and not a number ≥ 0 or null")
    return float(value) if value < math.inf else math.nan
