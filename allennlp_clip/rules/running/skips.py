"""Counts skipped steps, says why they happen, and stops a run that can only skip."""

import logging
import math
from collections import Counter
from typing import NoReturn, Optional

from allennlp_clip.results import NONFINITE_LOSS, SKIPPED_BY_CALLBACK, ClipResult
from allennlp_clip.rules.config.run_settings import RunSettings

logger = logging.getLogger(__name__)


class NonFiniteGradientError(RuntimeError):
    """Raised under `on_nonfinite: 'error'`, and after too many non-finite steps in a row."""

    result: Optional[ClipResult] = None
    """The values of the step that failed."""


class Skips:
    """Carries out `on_nonfinite` and `max_consecutive_skips`, and logs the skipped steps."""

    def __init__(self) -> None:
        self.nonfinite_in_a_row = 0
        self._count_by_cause: Counter = Counter()

    def count(self, step: int, result: ClipResult, settings: RunSettings, amp: bool) -> None:
        """Takes every step's result. Raises where the non-finite policy stops training."""
        if result.reason == SKIPPED_BY_CALLBACK:  # Whoever asked for it knows why.
            return
        if not math.isfinite(result.norm) or result.reason == NONFINITE_LOSS:
            self._nonfinite(step, result, settings, amp)
            return
        self.nonfinite_in_a_row = 0
        if result.skipped:
            self._by_rule(step, result)
        elif result.nonfinite_batches:
            self._count_by_cause["batch"] += 1
            if self._count_by_cause["batch"] == 1:
                logger.warning(
                    "Step %d: a batch's loss is not finite, as when it has no labels. The gradient "
                    "is, so the step is taken. The step log counts such batches.",
                    step,
                )

    def _nonfinite(self, step: int, result: ClipResult, settings: RunSettings, amp: bool) -> None:
        """Logs a step that was not finite, or raises if the block allows no more."""
        if result.reason == NONFINITE_LOSS:
            event = f"Step {step}: the loss is {result.loss}"
        else:
            culprit = repr(result.largest) if result.largest else "a parameter"
            event = f"Step {step}: the gradient of {culprit} is not finite"
        # Half precision overflows now and then, but that never makes the loss NaN.
        is_overflow = amp and not math.isnan(result.loss or 0)
        if settings.on_nonfinite == "error" and not is_overflow:
            _fail(f"{event}. To skip such steps, set on_nonfinite to 'skip'.", result)

        self.nonfinite_in_a_row += 1
        if self.nonfinite_in_a_row > settings.max_consecutive_skips:
            _fail(
                f"{event}. That makes {self.nonfinite_in_a_row} skipped in a row, and "
                f"max_consecutive_skips is {settings.max_consecutive_skips}.\n"
                "Look for the cause in the loss, the data or the learning rate, or raise that "
                "limit.",
                result,
            )
        if is_overflow and result.reason != NONFINITE_LOSS:
            self._log("overflow", logging.INFO, event, " and the loss scale backs off")
        else:
            self._log("nonfinite", logging.WARNING, event)

    def _by_rule(self, step: int, result: ClipResult) -> None:
        finding = f"finds a {result.reason}" if result.reason == "spike" else "declines it"
        event = f"Step {step}: the norm is {result.norm:.4g} and the rule {finding}"
        self._log("rule", logging.WARNING, event)

    def _log(self, cause: str, level: int, event: str, effect: str = "") -> None:
        self._count_by_cause[cause] += 1
        count = self._count_by_cause[cause]
        is_power_of_ten = count == 10 ** round(math.log10(count))
        if count <= 3 or is_power_of_ten:
            notice = " Only the 10th, 100th, 1000th and so on will be logged." if count == 3 else ""
            message = "%s, so the step is skipped%s (%d so far).%s"
            logger.log(level, message, event, effect, count, notice)


def _fail(message: str, result: ClipResult) -> NoReturn:
    error = NonFiniteGradientError(message)
    error.result = result
    raise error
