"""The keys that only the outermost block takes, whatever its type."""

from dataclasses import dataclass, fields
from typing import Any, Dict, List, Optional, Sequence, Tuple

from allennlp_clip import checks
from allennlp_clip.callbacks.base import Callback
from allennlp_clip.callbacks.checks.catalogue import CODES


@dataclass
class RunSettings:
    """The outermost block's keys, checked. `GradientClipper`'s docstring describes each."""

    on_nonfinite: str = "skip"
    max_consecutive_skips: int = 50
    log_examples: bool = False
    log_parts_every: Optional[int] = None
    max_learning_rate: Optional[float] = None
    on_divergence: str = "warn"
    divergence_metric: str = "-loss"
    log_activations_every: Optional[int] = None
    max_attention_logit: Optional[float] = None
    callbacks: Tuple[Callback, ...] = ()
    ignore_checks: Sequence[str] = ()

    def __post_init__(self) -> None:
        checks.choice("on_nonfinite", self.on_nonfinite, ["skip", "error"])
        self.max_consecutive_skips = checks.whole(
            "max_consecutive_skips", self.max_consecutive_skips, 0
        )
        if not isinstance(self.ignore_checks, (list, tuple)):
            checks.refuse("ignore_checks", self.ignore_checks, 'a list, such as ["no_gradient"]')
        for index, code in enumerate(self.ignore_checks):
            checks.choice(f"ignore_checks[{index}]", code, CODES)
        self.ignore_checks = list(self.ignore_checks) or ()
        checks.flag("log_examples", self.log_examples)
        if self.log_parts_every is not None:
            self.log_parts_every = checks.whole(
                "log_parts_every", self.log_parts_every, 1, ", or null to keep the log small"
            )
        checks.choice("on_divergence", self.on_divergence, ["warn", "stop", "rollback", "ignore"])
        checks.signed_name("divergence_metric", self.divergence_metric)
        if self.on_divergence == "rollback" and not self.max_consecutive_skips:
            checks.refuse(
                "max_consecutive_skips", 0, "at least 1, or no roll-back could come first"
            )
        if self.max_learning_rate is not None:
            self.max_learning_rate = checks.positive(
                "max_learning_rate", self.max_learning_rate, ", or null for no ceiling"
            )
        if self.log_activations_every is not None:
            self.log_activations_every = checks.whole(
                "log_activations_every", self.log_activations_every, 1, ", or null to record none"
            )
        if self.max_attention_logit is not None:
            self.max_attention_logit = checks.positive(
                "max_attention_logit", self.max_attention_logit, ", or null for no limit"
            )

    def model_keys(self) -> List[str]:
        """Returns the keys that are set, and that look inside the model."""
        keys = "log_activations_every", "max_attention_logit"
        return [key for key in keys if getattr(self, key) is not None]

    def rate_keys(self) -> List[str]:
        """Returns the keys that are set, and that act after the optimizer's step."""
        is_set = {
            "max_learning_rate": self.max_learning_rate is not None,
            "on_divergence": self.on_divergence == "rollback",
        }
        return [key for key in is_set if is_set[key]] + self.model_keys()

    def pipeline_keys(self) -> List[str]:
        """Returns the keys that are set, and that need a pipeline to follow the run."""
        is_set = {
            "on_divergence": self.on_divergence == "stop",
            "divergence_metric": self.divergence_metric != "-loss",
            "callbacks": bool(self.callbacks),
            "ignore_checks": bool(self.ignore_checks),
        }
        return [key for key in is_set if is_set[key]]

    def changed(self) -> Dict[str, Any]:
        """Returns the keys that are not at their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}


KEYS = tuple(field.name for field in fields(RunSettings))
