"""What the trainer's checkpoint holds beyond AllenNLP's own keys, and which checkpoints stay."""

import logging
import shlex
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Set

from allennlp_clip.gradients.optim import amp
from allennlp_clip.health.verdict import Verdict
from allennlp_clip.patching import Patch, patched
from allennlp_clip.pipeline import Pipeline
from allennlp_clip.reporting.advice import healthy_checkpoints
from allennlp_clip.reporting.readers.allennlp import Position
from allennlp_clip.reporting.sources import Source
from allennlp_clip.runlog.tally import EpochTally
from allennlp_clip.saving import encoding, schema

logger = logging.getLogger(__name__)

CLIPPER, SCALER, METRICS = "gradient_clipper", "grad_scaler", "gradient_clipping_metrics"


class WithMovingAverage(NamedTuple):
    """Lets a snapshot hold the trainer's moving average, which bad weights would spoil for long."""

    model: Any
    moving_average: Any

    def weights(self) -> List[Any]:
        trained = [p for p in self.model.parameters() if p.requires_grad]
        return [*trained, *self.moving_average._shadows.values()]

    def weights_written(self) -> None:
        pass


def save(pipeline: Pipeline, scaler: Any, epoch: EpochTally) -> Dict[str, Any]:
    figures = {key: getattr(epoch, key) for key in schema.EPOCH_KEYS}
    rest = {**pipeline.state_dict(), "epoch": encoding.dumps(figures, "The epoch's figures")}
    saved = {CLIPPER: rest.pop("clipper"), METRICS: rest}
    if amp.is_enabled(scaler):
        saved[SCALER] = {"format_version": schema.RULE_FORMAT, "state": scaler.state_dict()}
    return saved


def load(saved: Dict[str, Any], pipeline: Pipeline, scaler: Any) -> EpochTally:
    if CLIPPER not in saved:
        pipeline.resume(None, saved.get("total_batches_completed", 0))
        return EpochTally()
    rest = saved.get(METRICS, {"format_version": 1})
    pipeline.resume({**rest, "clipper": saved[CLIPPER]})
    if SCALER in saved and scaler is not None:
        schema.check_version(saved[SCALER], "the gradient scaler")
        scaler.load_state_dict(saved[SCALER]["state"])
    return EpochTally(**schema.read_epoch(rest["epoch"])) if "epoch" in rest else EpochTally()


def warn_if_clipped(saved: Dict[str, Any]) -> None:
    if CLIPPER in saved:
        logger.warning(
            "The checkpoint was written with a gradient clipper, but this trainer has no "
            "gradient_clipper, so training goes on without it."
        )


@contextmanager
def watching(checkpointer: Any) -> Iterator[List[Dict[str, Any]]]:
    """Collects the trainer state that `checkpointer` loads, which saves reading the files twice."""
    loaded: List[Dict[str, Any]] = []

    def load_checkpoint(stock: Callable) -> Any:
        state = stock()
        if state is not None:
            loaded.append(state[1])
        return state

    if checkpointer is None:
        yield loaded
        return
    with patched(checkpointer, "load_checkpoint", load_checkpoint):
        yield loaded


def spare_last_healthy(checkpointer: Any, folder: Path, pipeline: Pipeline) -> None:
    """A run that has blown up goes on saving, which would push out the one to rescue it from."""
    source = Source(str(folder))
    spared: Set[Any] = set()

    def remove(stock: Callable, *checkpoint: int) -> None:
        path = folder / "model_state_e{}_b{}.th".format(*checkpoint)
        if pipeline.good_checkpoints.step_of(path) is not None:
            return
        try:
            verdict = Verdict(source.read())
            has_failed = verdict.trouble is not None or verdict.has_a_setback
            healthy = list(map(Position.of, healthy_checkpoints(verdict))) if has_failed else []
        except Exception as error:  # Judging a run must never be what stops it.
            logger.debug("Cannot tell whether the run is healthy: %r", error)
            healthy = []
        if checkpoint not in healthy[:1]:
            stock(*checkpoint)
        elif checkpoint not in spared:
            spared.add(checkpoint)
            logger.warning(
                "The run seems to be going wrong, so its last healthy checkpoint is kept. To see "
                "why, run: allennlp clip-report %s",
                shlex.quote(str(folder)),
            )

    Patch(checkpointer, "_remove_checkpoint", remove)
