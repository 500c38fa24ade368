"""A run as it was read: what its files state, and the series that it is judged by."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional

from allennlp_clip.diagnosis.series import EMPTY_SERIES, Series
from allennlp_clip.diagnosis.thresholds import WINDOW_STEPS
from allennlp_clip.reporting.readers.rows import Rows
from allennlp_clip.storage.log.reader import LoggedSteps


class Metric(NamedTuple):
    """A named series, and which way is better."""

    name: str
    higher_is_better: bool
    series: Series

    @property
    def signed_name(self) -> str:
        """Its name, after + if higher is better and - if lower is."""
        return ("+" if self.higher_is_better else "-") + self.name

    @property
    def costs(self) -> Series:
        """The series, negated if higher is better. A value that was not finite stays infinite."""
        steps, values = self.series
        costs = -values if self.higher_is_better else values.copy()
        costs[values == math.inf] = math.inf
        return Series(steps, costs)


class Checkpoint(NamedTuple):
    """One of a run's checkpoints."""

    step: int
    """How many had been taken."""
    path: Path


@dataclass
class Reading:
    """How much of the input was used. It is `read` in the report's JSON."""

    points: int = 0
    """How many values of the judged metric were read."""
    set_aside: int = 0
    """How many points a resume has replaced."""
    unparsed: int = 0
    """How many lines name the loss, but have no number for it."""
    left_out: List[str] = field(default_factory=list)
    """The metrics that were not used."""
    guesses: List[str] = field(default_factory=list)


@dataclass
class Run:
    """One run. A reader fills in what the files state, and `selection` then picks the series."""

    name: str
    folder: Path
    log: Optional[LoggedSteps] = None
    """Our own step log, if the run had a block."""
    rows: Rows = field(default_factory=Rows)
    """What another tool has logged."""
    framework: Optional[str] = None
    finished: bool = False
    error: Optional[str] = None
    settings: Dict[str, Any] = field(default_factory=dict)
    """The run's settings, in one flat dict with dotted keys."""
    monitor: Optional[str] = None
    """The metric by which the run picks its best model, after + or -."""
    checkpoints: List[Checkpoint] = field(default_factory=list)
    unreadable: List[str] = field(default_factory=list)
    """What is wrong with any part of the input that had to be left out."""

    is_the_last_job: bool = True
    unit: str = "step"
    """What the series count: `"step"`, `"epoch"`, or `"point"` where the log has neither."""
    loss: Series = EMPTY_SERIES
    norm: Series = EMPTY_SERIES
    rate: Series = EMPTY_SERIES
    """The learning rate that was asked for."""
    stand_in: Optional[Metric] = None
    """A training metric to judge in place of the loss, such as a reward."""
    score: Optional[Metric] = None
    training_score: Optional[Metric] = None
    """A score on the training batches. It is read only where validation has none."""
    validation_loss: Optional[Metric] = None
    names: Dict[str, str] = field(default_factory=dict)
    """What another tool's log calls the step, the loss, the norm and the rate."""
    reading: Reading = field(default_factory=Reading)

    @property
    def training(self) -> Metric:
        """The training metric that is judged."""
        return self.stand_in or Metric("loss", False, self.loss)

    @property
    def validation(self) -> Optional[Metric]:
        """The validation score, or else the validation loss."""
        return self.score or self.validation_loss

    @property
    def last_step(self) -> int:
        """The last step of which anything is known."""
        if self.log is not None:
            return int(self.log.step[-1])
        metrics = self.training, self.score, self.validation_loss
        known = [self.norm, *(metric.series for metric in metrics if metric)]
        return max((int(series.steps[-1]) for series in known if series), default=0)

    @property
    def block(self) -> Dict[str, Any]:
        """The last block that the run used."""
        return self.log.block if self.log else {}

    @property
    def optimizer_kind(self) -> Optional[str]:
        """The `kind` of the run's optimizer, where the log or the config tells."""
        kinds = list(self.log.noted("optimizer_kind").values()) if self.log else []
        if kinds:
            return kinds[-1]
        return "sgd" if self.settings.get("trainer.optimizer.type") == "sgd" else None

    def is_at_the_start(self, step: int) -> bool:
        """Returns whether a step is so early that nothing is lost by starting again."""
        return step <= (WINDOW_STEPS if self.unit == "step" else 1)

    def when(self, step: int) -> str:
        """Names a step in the log's own unit. AllenNLP numbers its epochs from 0."""
        if self.unit == "epoch" and self.framework == "allennlp":
            return f"epoch {step - 1}"
        return f"{self.unit} {step}"


def flattened(settings: Any, prefix: str = "") -> Dict[str, Any]:
    """Turns nested settings into one dict with dotted keys."""
    if not isinstance(settings, dict):
        return {prefix[:-1]: settings}
    found: Dict[str, Any] = {}
    for key, value in settings.items():
        found.update(flattened(value, f"{prefix}{key}."))
    return found
