"""What a run's framework says of it: its settings, its metrics, its checkpoints and its end."""

import math
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional

import numpy as np

from allennlp_clip.storage.log import files
from allennlp_clip.storage.log.decoding import read_text
from allennlp_clip.storage.log.redaction import redact

_HIGHER_IS_BETTER = re.compile(
    r"acc|f1|f_?score|bleu|rouge|meteor|chrf|auc|auroc|precision|recall|exact|match|reward|return"
    r"|rew_|iou|dice|pearson|spearman|matthews|ndcg|mrr|(?<![a-z])(map|em|r2|las|uas)(?![a-z])",
    re.IGNORECASE,
)


class Series(NamedTuple):
    """One metric by step. A value that was not finite is infinite."""

    steps: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, by_step: Dict[int, float]) -> "Series":
        """Builds a series from a dict of values by step."""
        steps = sorted(by_step)
        return cls(np.array(steps, dtype=np.int64), np.array([by_step[s] for s in steps], float))

    def __bool__(self) -> bool:
        return len(self.steps) > 0

    def between(self, first: float, last: float = math.inf) -> "Series":
        """Returns the part from step `first` to step `last`, both included."""
        own = slice(self.steps.searchsorted(first), self.steps.searchsorted(last, "right"))
        return Series(self.steps[own], self.values[own])


EMPTY_SERIES = Series.of({})


class Metric(NamedTuple):
    """A named series, and which way is better."""

    name: str
    higher_is_better: bool
    series: Series

    @property
    def costs(self) -> Series:
        """The same, where lower is better."""
        values = self.series.values
        flipped = np.where(values == math.inf, math.inf, -values)
        return Series(self.series.steps, flipped if self.higher_is_better else values)


class Checkpoint(NamedTuple):
    """One of a run's checkpoints."""

    step: int
    """How many had been taken."""
    path: Path


class Epoch(NamedTuple):
    """The metrics of one of AllenNLP's epochs."""

    number: int
    loss: Optional[float]
    score: Optional[float]
    """The validation metric."""
    validation_loss: Optional[float]


@dataclass
class Outcome:
    """All that is known of a run besides its steps."""

    finished: bool = False
    error: Optional[str] = None
    settings: Dict[str, Any] = field(default_factory=dict)
    """Flat, under dotted keys."""
    metric: Optional[str] = None
    higher_is_better: bool = False
    score: Optional[float] = None
    """The last value of the validation metric."""
    epochs: List[Epoch] = field(default_factory=list)
    """AllenNLP's."""
    framework: str = "torch"
    validation: Optional[Metric] = field(default=None, compare=False)
    validation_loss: Series = field(default=EMPTY_SERIES, compare=False)
    epoch_losses: Series = field(default=EMPTY_SERIES, compare=False)
    signal: Optional[Metric] = field(default=None, compare=False)
    """A metric of each step to judge by in place of the loss, such as a reward."""
    checkpoints: List[Checkpoint] = field(default_factory=list)
    resumes: List[int] = field(default_factory=list)
    """The first step after each."""
    names: Dict[str, str] = field(default_factory=dict)
    """What another tool's log calls the step, the loss, the norm and the rate."""
    unreadable: List[str] = field(default_factory=list)
    """What is wrong with any file that had to be left out."""


def is_higher_better(name: str) -> bool:
    """Guesses from a metric's name whether higher is better."""
    return "loss" not in name.lower() and bool(_HIGHER_IS_BETTER.search(name))


def read_outcome(folder: Path) -> Outcome:
    """Reads how a run ended, its settings and any epochs, from the files in its folder."""
    error_file = folder / files.ERROR_NAME
    error = redact(read_text(error_file).strip()) if error_file.is_file() else None
    summary, config = json_object(folder / files.SUMMARY_NAME), json_object(folder / "config.json")
    summary, config = redact(summary), redact(config)
    has_metrics = (folder / "metrics.json").is_file()
    finished = error is None and (bool(summary) or has_metrics)
    trainer = config["trainer"] if isinstance(config.get("trainer"), dict) else {}
    if summary and not trainer:
        settings, score = flattened(summary.get("settings", {})), number(summary.get("score"))
        metric = summary.get("metric")
        return Outcome(finished, error, settings, metric, is_higher_better(str(metric)), score)

    wanted = trainer.get("validation_metric", "-loss")
    signed = str(wanted[0] if isinstance(wanted, list) and wanted else wanted)
    key, epochs = f"validation_{signed[1:]}", []
    for index, metrics in allennlp_epochs(folder).items():
        figures = (number(metrics.get(k)) for k in ("training_loss", key, "validation_loss"))
        epochs.append(Epoch(index, *figures))
    last = number(json_object(folder / "metrics.json").get(key))
    score = next((epoch.score for epoch in reversed(epochs) if epoch.score is not None), last)
    settings = flattened(config) if trainer else {}
    framework = "allennlp" if trainer or has_metrics or epochs else "torch"
    metric = signed[1:] if framework == "allennlp" else None
    return Outcome(finished, error, settings, metric, signed[:1] == "+", score, epochs, framework)


def allennlp_epochs(folder: Path) -> Dict[int, Dict[str, Any]]:
    """Returns the metrics of each of AllenNLP's epochs, in order."""
    numbers = {p.stem.rpartition("_")[2]: p for p in folder.glob("metrics_epoch_*.json")}
    found = {int(index): json_object(path) for index, path in numbers.items() if index.isdigit()}
    return {index: found[index] for index in sorted(found) if found[index]}


def flattened(settings: Any, prefix: str = "") -> Dict[str, Any]:
    """Turns nested settings into one dict with dotted keys."""
    if not isinstance(settings, dict):
        return {prefix[:-1]: settings}
    found: Dict[str, Any] = {}
    for key, value in settings.items():
        found.update(flattened(value, f"{prefix}{key}."))
    return found


def json_object(path: Path) -> Dict[str, Any]:
    """Reads a JSON object, or returns an empty one if the file is absent or damaged."""
    found = files.read_json(path)
    return found if isinstance(found, dict) else {}


def number(value: Any) -> Optional[float]:
    """
    Returns a JSON number as a float. NaN becomes infinity, which is as bad and can be compared.
    """
    if type(value) not in (int, float):
        return None
    return float(value) if abs(value) <= sys.float_info.max else math.inf
