"""The keys that only the outermost block takes, whatever its type."""

from dataclasses import dataclass, fields
from typing import Any, Dict, List, Optional

from allennlp_clip import checks


@dataclass
class RunSettings:
    on_nonfinite: str = "skip"
    max_consecutive_skips: int = 50
    log_examples: bool = True
    log_parts_every: Optional[int] = None
    max_learning_rate: Optional[float] = None

    def __post_init__(self) -> None:
        checks.choice("on_nonfinite", self.on_nonfinite, ["skip", "error"])
        self.max_consecutive_skips = checks.whole(
            "max_consecutive_skips", self.max_consecutive_skips, 0
        )
        checks.flag("log_examples", self.log_examples)
        if self.log_parts_every is not None:
            self.log_parts_every = checks.whole(
                "log_parts_every", self.log_parts_every, 1, ", or null to keep the log small"
            )
        if self.max_learning_rate is not None:
            self.max_learning_rate = checks.positive(
                "max_learning_rate", self.max_learning_rate, ", or null for no ceiling"
            )

    def rate_keys(self) -> List[str]:
        return ["max_learning_rate"] if self.max_learning_rate else []

    def changed(self) -> Dict[str, Any]:
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}


KEYS = tuple(field.name for field in fields(RunSettings))
