"""Sends each step's result to the epoch's metrics, the step log, log writers and progress bar."""

import logging
from collections import deque
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Deque, Dict, Iterator, List, Optional, Sequence, Tuple

from allennlp.training.callbacks import TrainerCallback
from allennlp.training.callbacks.log_writer import LogWriterCallback

from allennlp_clip.reporting.step_log import StepLog
from allennlp_clip.reporting.tally import EPOCH_KEYS, Tally
from allennlp_clip.results import ClipResult

logger = logging.getLogger(__name__)


class Recorder(TrainerCallback):
    def __init__(self, folder: Any, settings: Dict[str, Any], writes_files: bool) -> None:
        super().__init__(folder)
        self._log = StepLog(Path(folder), settings) if writes_files and folder else None
        self._step: Optional[int] = None
        self._epoch = Tally()
        self._recent: Deque[Tuple[int, ClipResult]] = deque(maxlen=8)
        self._writers: List[LogWriterCallback] = []
        self._intervals: List[Tally] = []
        self._run_metrics: Dict[str, Any] = {}
        self._is_primary = False

    def steps_before(self, counted_by_trainer: int) -> int:
        """The trainer's count is rebuilt by replay on resume, so our own saved count wins."""
        if self._step is None:
            self._step = counted_by_trainer
        return self._step

    def record(self, result: ClipResult, epoch: int, norm_before: Optional[float]) -> None:
        self._step = self.steps_before(0) + 1
        self._recent.append((self._step, result))
        for tally in (self._epoch, *self._intervals):
            tally.add(result)
        if self._log is not None:
            self._log.write(self._step, epoch, result, norm_before)

    def finish_epoch(self) -> Dict[str, float]:
        for key in EPOCH_KEYS:  # AllenNLP reuses one dict, where an absent key would go stale.
            self._run_metrics.pop(f"training_{key}", None)
        finished, self._epoch = self._epoch, Tally()
        return finished.epoch_metrics()

    @contextmanager
    def training(self, callbacks: Sequence[TrainerCallback]) -> Iterator[None]:
        if self._is_primary:
            self._writers = [c for c in callbacks if isinstance(c, LogWriterCallback)]
            self._intervals = [Tally() for _ in self._writers]
        if self._log is not None:
            self._log.forget_error()
        failure = None
        try:
            yield
        except BaseException as error:
            failure = error
            if "nan loss encountered" in str(error):
                self._explain_nan_loss()
            raise
        finally:
            if self._log is not None:
                self._log.close(failure)
            self._send_to_writers(everything=True)

    def on_start(self, trainer: Any, is_primary: bool = True, **kwargs: Any) -> None:
        self._is_primary = is_primary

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
        if is_training and self._epoch.steps and self._recent:
            self._send_to_writers(everything=False)
            # The progress bar is drawn from this dict, which the other callbacks have had.
            batch_metrics["grad_norm"] = self._recent[-1][1].norm
            batch_metrics["clip_rate"] = self._epoch.clip_rate

    def on_epoch(self, trainer: Any, metrics: Dict[str, Any], *_: Any, **__: Any) -> None:
        self._run_metrics = metrics

    def save(self) -> Dict[str, Any]:
        return {"step": self._step, "epoch": self._epoch.save()}

    def load(self, saved: Dict[str, Any]) -> None:
        self._step = saved["step"]
        self._epoch.load(saved["epoch"])

    def _send_to_writers(self, everything: bool) -> None:
        for i, writer in enumerate(self._writers):
            if self._intervals[i].steps and (everything or writer._should_log_this_batch()):
                interval, self._intervals[i] = self._intervals[i], Tally()
                writer.log_scalars(interval.interval_metrics(), log_prefix="gradient_clipping")

    def _explain_nan_loss(self) -> None:
        if not self._recent:
            logger.error("The loss was NaN before any step of this run, so no gradient caused it.")
            return
        lines = [
            f"  step {step}: norm {result.norm:.4g}, largest gradient in '{result.largest}'"
            + (" (skipped)" if result.skipped else " (clipped)" if result.clipped else "")
            for step, result in self._recent
        ]
        logger.error("The loss is NaN. The last gradient norms were:\n%s", "\n".join(lines))
