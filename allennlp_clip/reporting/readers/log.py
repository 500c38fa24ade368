"""What every reader gives: named figures by step, and checkpoints."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, Dict, List, Optional

from allennlp_clip.runlog.outcome import NOTHING, Checkpoint, Series

# The usual names of each figure, without any "train" before them, likeliest first.
LOSS = "loss_step", "loss", "batch_loss", "loss_epoch", "total_loss", "loss_train"
NORM = "gradient_clipping_norm", "grad_norm", "gradient_norm", r"grad_2(\.0)?_norm_total(_step)?"
RATE = "learning_rate", "lr", r"lr-.*(?<!momentum)(?<!weight_decay)"
REWARD = (r"(.*_)?(rewards?|(mean|episode|rlhf)_reward|ep_rew_mean|episod(e|ic)_return)(_step)?",)

_TRAINING = re.compile(r"^(train_samples|train|training)_")
_VALIDATION = re.compile(r"^(eval|val|valid|validation|dev)_|_(val|valid|validation)$")


@dataclass
class Log:
    framework: str
    unit: str = "step"
    finished: bool = False
    figures: Dict[str, Dict[int, float]] = field(default_factory=dict)
    checkpoints: List[Checkpoint] = field(default_factory=list)
    resumes: List[int] = field(default_factory=list)

    def add(self, name: str, step: int, value: Any) -> None:
        """Records come in the order in which they were written. A resume repeats some steps."""
        if isinstance(value, bool) or not isinstance(value, (int, float)):
            return
        own = self.figures.setdefault(name, {})
        if own and step < next(reversed(own)):
            self.resumes.append(step)
            while own and next(reversed(own)) >= step:
                own.popitem()
        own[step] = float(value) if abs(value) < 1e300 else math.inf

    def training(self, *patterns: str) -> Optional[str]:
        """The name of the training figure that matches the earliest of `patterns`."""
        plain = {n: _TRAINING.sub("", _plain(n)) for n in self.figures if not is_validation(n)}
        matches = (name for p in patterns for name in plain if re.fullmatch(p, plain[name]))
        return next(matches, None)

    def validation(self) -> Dict[str, str]:
        """The validation figures' names, by what is left without the word that says so."""
        return {short_name(name): name for name in self.figures if is_validation(name)}

    def series(self, name: Optional[str]) -> Series:
        return NOTHING if name is None else Series.of(self.figures[name])


def is_validation(name: str) -> bool:
    return bool(_VALIDATION.search(_plain(name)))


def short_name(name: str) -> str:
    return _TRAINING.sub("", _VALIDATION.sub("", _plain(name)))


def _plain(name: str) -> str:
    return name.strip().lower().replace("/", "_")
