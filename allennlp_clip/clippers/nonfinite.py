"""What happens when a gradient is infinite or NaN."""

import logging
from collections import Counter
from typing import Optional

from allennlp_clip import checks
from allennlp_clip.gradients.step import Step
from allennlp_clip.results import ClipResult

logger = logging.getLogger(__name__)

DEFAULTS = {"on_nonfinite": "skip", "max_consecutive_skips": 50}


class NonFiniteGradientError(RuntimeError):
    """Raised under `on_nonfinite: 'error'`, and after too many skipped steps in a row."""

    result: Optional[ClipResult] = None
    """The figures of the step that failed."""


class NonFinitePolicy:
    def __init__(self, on_nonfinite: object, max_consecutive_skips: object) -> None:
        self.on_nonfinite = checks.choice("on_nonfinite", on_nonfinite, ["skip", "error"])
        self.max_consecutive_skips = checks.whole("max_consecutive_skips", max_consecutive_skips, 0)
        self.consecutive_skips = 0
        self._seen: Counter = Counter()

    def changed_settings(self) -> dict:
        return {key: getattr(self, key) for key in DEFAULTS if getattr(self, key) != DEFAULTS[key]}

    def handle(self, step: Step, number: int, result: ClipResult) -> None:
        """Skips the step, or raises."""
        culprit = f"'{result.largest}'" if result.largest else "a parameter"
        event = f"Step {number}: the gradient of {culprit} is not finite"
        overflow = step.scaling.active
        step.discard()
        if self.on_nonfinite == "error" and not overflow:
            raise _error(f"{event}. To skip such steps, set on_nonfinite to 'skip'.", result)

        self.consecutive_skips += 1
        if self.consecutive_skips > self.max_consecutive_skips:
            raise _error(
                f"{event}. That makes {self.consecutive_skips} skipped in a row, and "
                f"max_consecutive_skips is {self.max_consecutive_skips}. Look for the cause in the "
                "loss, the data or the learning rate, or raise that limit.",
                result,
            )
        self._seen[overflow] += 1
        count = self._seen[overflow]
        if count <= 3 or str(count).rstrip("0") == "1":
            logger.log(
                logging.INFO if overflow else logging.WARNING,
                "%s, so the step is skipped%s (%d so far).%s",
                event,
                " and the loss scale backs off" if overflow else "",
                count,
                " Only the 10th, 100th, 1000th and so on will be logged." if count == 3 else "",
            )


def _error(message: str, result: ClipResult) -> NonFiniteGradientError:
    error = NonFiniteGradientError(message)
    error.result = result
    return error
