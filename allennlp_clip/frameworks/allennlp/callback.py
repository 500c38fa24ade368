"""Sends each step's result to the epoch's metrics, the log writers and the progress bar."""

import logging
import math
import shlex
from collections import deque
from typing import Any, Deque, Dict, List, Optional, Sequence, Tuple

from allennlp.training.callbacks import TrainerCallback
from allennlp.training.callbacks.log_writer import LogWriterCallback
from allennlp_clip.callbacks.metrics import EPOCH_KEYS, EpochTally, Tally
from allennlp_clip.results import ClipResult

logger = logging.getLogger(__name__)


class MetricsCallback(TrainerCallback):
    """The `TrainerCallback` that shows clipping in AllenNLP's own metrics."""

    def __init__(self, serialization_dir: Any) -> None:
        super().__init__(serialization_dir)
        self.epoch = EpochTally()
        self._recent: Deque[Tuple[int, ClipResult]] = deque(maxlen=8)
        self._last: Optional[ClipResult] = None
        self._writers: List[LogWriterCallback] = []
        self._intervals: List[Tally] = []
        self._run_metrics: Dict[str, Any] = {}

    def add(self, step: int, result: ClipResult) -> None:
        """Counts one step."""
        self._last = result
        if not (self._recent and self._recent[-1][1].skipped and result.skipped):
            self._recent.append((step, result))
        for tally in (self.epoch, *self._intervals):
            tally.add(result)

    def finish_epoch(self) -> Dict[str, float]:
        """Returns the epoch's metrics, and starts the next epoch's."""
        # AllenNLP reuses one dict, where an absent key would go stale.
        for key in (*EPOCH_KEYS, "rollbacks", "steps_lost"):
            self._run_metrics.pop(f"training_{key}", None)
        finished = self.epoch
        self.epoch = EpochTally()
        return finished.metrics()

    def write_to(self, callbacks: Sequence[TrainerCallback]) -> None:
        """Finds the log writers, such as TensorBoard's, among the trainer's callbacks."""
        self._writers = [
            callback for callback in callbacks if isinstance(callback, LogWriterCallback)
        ]
        self._intervals = [Tally() for _ in self._writers]

    def flush(self, only_due: bool = False) -> None:
        """Sends each writer the steps since it last got any."""
        for i, writer in enumerate(self._writers):
            if self._intervals[i].steps and (not only_due or writer._should_log_this_batch()):
                interval = self._intervals[i]
                self._intervals[i] = Tally()
                writer.log_scalars(interval.metrics(), log_prefix="gradient_clipping")

    def explain_failure(self) -> None:
        """Logs the last norms, and the command that reports on the run."""
        lines = [
            f"  step {step}: norm {result.norm:.4g}, largest gradient in {result.largest!r}"
            + _outcome(result)
            for step, result in self._recent
        ]
        if lines:
            logger.error("The last gradient norms were:\n%s", "\n".join(lines))
        if self.serialization_dir is not None:
            logger.error(
                "For the cause and a way on, run: allennlp clip-report %s",
                shlex.quote(str(self.serialization_dir)),
            )

    def on_batch(
        self,
        trainer: Any,
        batch_inputs: Any,
        batch_outputs: Any,
        batch_metrics: Dict[str, Any],
        epoch: int,
        batch_number: int,
        is_training: bool,
        *_: Any,
        **__: Any,
    ) -> None:
        """Adds the norm and the share of clipped steps to the progress bar."""
        if is_training and trainer._validation_data_loader is None:
            trainer.clipping_pipeline.observe_figures(batch_metrics)
        if is_training and self.epoch.steps and self._last is not None:
            self.flush(only_due=True)
            # The progress bar is drawn from this dict, which the other callbacks have had.
            batch_metrics.update(self.epoch.mean_of_finite_losses())
            batch_metrics.update(grad_norm=self._last.norm, clip_rate=self.epoch.clip_rate)
            if self._last.loss is not None and not math.isfinite(self._last.loss):
                batch_metrics["batch_loss"] = self._last.loss
            if self.epoch.learning_rate_in_force is not None:
                batch_metrics["lr_in_force"] = self.epoch.learning_rate_in_force
            if self.epoch.skipped:
                batch_metrics["skipped_steps"] = self.epoch.skipped

    def on_epoch(self, trainer: Any, metrics: Dict[str, Any], *_: Any, **__: Any) -> None:
        """Shows the guard the epoch's validation metrics."""
        self._run_metrics = metrics
        validation = {key: value for key, value in metrics.items() if key.startswith("validation_")}
        trainer.clipping_pipeline.observe_figures(validation, are_all=True)


def _outcome(result: ClipResult) -> str:
    if result.skipped:
        return " (skipped)"
    return " (clipped)" if result.clipped else ""
