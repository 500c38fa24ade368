"""What every reader gives: named metrics by step, and checkpoints."""

import math
import re
from dataclasses import dataclass, field
from functools import lru_cache
from numbers import Real
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

from allennlp_clip.storage.log.decoding import ReportError
from allennlp_clip.storage.log.outcome import EMPTY_SERIES, Checkpoint, Series

# The usual names of each metric, without any "train" before them, likeliest first.
STEP = "(.*_)?global_step", "_?step", "steps|it(er(ation)?s?)?|(num_)?updates?", "batch(_idx)?"
LOSS = (
    *("loss_step", "loss", "batch_loss", "loss_epoch", "(lm|total|mean|avg)_loss", "loss_train"),
    "xent|nll|cross_entropy|cost",
)
LOSS_OF_A_PART = (".*_loss(_step)?", "loss_(?!scale).*")
NORM = (
    *("gradient_clipping_norm", r"(?!max_|clip_)(.*_)?grad(ient)?_?norm(_step)?", "g?norm"),
    r"grad_2(\.0)?_norm_total(_step)?",
)
RATE = "(.*_)?learning_rate", "(.*_)?lr", r"lr-.*(?<!momentum)(?<!weight_decay)"
REWARD = (r"(.*_)?(rewards?|(mean|episode|rlhf)_reward|ep_rew_mean|episod(e|ic)_return)(_step)?",)

_TRAINING = re.compile(r"^((train_samples|train|training)_)+")
_VALIDATION = re.compile(
    r"^(eval(uation)?|val|valid|validation|dev|test)_|_(val|valid|validation|test)$"
)


class Names(NamedTuple):
    """What the user has said that the metrics are called."""

    metric: Optional[str] = None
    """After + or -."""
    step: Optional[str] = None
    loss: Optional[str] = None
    norm: Optional[str] = None
    rate: Optional[str] = None


@dataclass
class Log:
    """What another tool has logged of a run."""

    framework: str
    unit: str = "step"
    finished: bool = False
    figures: Dict[str, Dict[int, float]] = field(default_factory=dict)
    checkpoints: List[Checkpoint] = field(default_factory=list)
    resumes: List[int] = field(default_factory=list)
    settings: Dict[str, Any] = field(default_factory=dict)
    error: Optional[str] = None
    unreadable: Optional[str] = None
    """What is wrong with a file that had to be left out."""
    names: Dict[str, str] = field(default_factory=dict)
    """Which were taken for the step, the loss, the norm and the rate."""
    other_names: Dict[str, None] = field(default_factory=dict)
    """Those of metrics that were not kept."""

    def add(self, name: str, step: int, value: Any) -> None:
        """Records come in the order in which they were written. A resume repeats some steps."""
        if isinstance(value, bool) or not isinstance(value, (float, Real)):
            return
        number: Any = value
        own = self.figures.setdefault(name, {})
        if own and step < next(reversed(own)):
            self.resumes.append(step)
            while own and next(reversed(own)) >= step:
                own.popitem()
        own[step] = float(value) if -1e300 < number < 1e300 else math.inf

    def training(self, *patterns: str) -> Optional[str]:
        """
        Returns the training metric that matches the earliest of `patterns`, unless it is far rarer.
        """
        own = [n for n in self.figures if not is_validation(n) and first_match([n], patterns)]
        most = max((len(self.figures[name]) for name in own), default=0)
        return first_match([name for name in own if 3 * len(self.figures[name]) > most], patterns)

    def take(self, role: str, wanted: Optional[str], *patterns: Sequence[str]) -> Series:
        """
        Returns the metric for a role: the one that the user `wanted`, or else the first to match.
        """
        name = next(filter(None, (self.training(*pattern) for pattern in patterns)), None)
        if wanted is not None:
            alike = (n for n in self.figures if _plain(n) == _plain(wanted))
            name = wanted if wanted in self.figures else next(alike, None)
            if name is None:
                raise ReportError(f"--{role} is {wanted}, but the log has only: {self.listed()}.")
        if name is not None:
            self.names[role] = name
        return self.series(name)

    def listed(self) -> str:
        """Names the log's first metrics, for a message."""
        return ", ".join([*self.figures, *self.other_names][:30]) or "its loss"

    def validation(self) -> Dict[str, str]:
        """Returns the validation metrics' names, by what is left without the word that says so."""
        own = sorted(filter(is_validation, self.figures), key=lambda name: -len(self.figures[name]))
        found: Dict[str, str] = {}
        for name in own:  # The most frequent come first, and so before the one test at the end.
            found.setdefault(short_name(name), name)
        return found

    def series(self, name: Optional[str]) -> Series:
        """Returns one metric by step."""
        return EMPTY_SERIES if name is None else Series.of(self.figures[name])


def first_match(names: Sequence[str], patterns: Sequence[str]) -> Optional[str]:
    """Returns the name that matches the earliest of `patterns`, if any does."""
    plain = {name: _TRAINING.sub("", _plain(name)) for name in names}
    return next((name for p in patterns for name in plain if re.fullmatch(p, plain[name])), None)


@lru_cache(maxsize=4096)
def is_validation(name: str) -> bool:
    """Returns whether a metric's name says that it is of validation."""
    return bool(_VALIDATION.search(_plain(name)))


def short_name(name: str) -> str:
    """Returns a metric's name without its sign, or a word such as "train" or "val"."""
    return _TRAINING.sub("", _VALIDATION.sub("", _plain(name.lstrip("+-"))))


def _plain(name: str) -> str:
    return re.sub("[/ ]", "_", name.strip().lower())
