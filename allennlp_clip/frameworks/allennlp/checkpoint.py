"""What the trainer's checkpoint holds beyond AllenNLP's own keys, and which checkpoints stay."""

import logging
import os
import re
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Dict, Iterator, List, Optional

from allennlp.training import Checkpointer
from allennlp_clip.callbacks.metrics import EpochTally
from allennlp_clip.gradients.optim import amp
from allennlp_clip.patching import Patch, patched
from allennlp_clip.pipeline import Pipeline
from allennlp_clip.storage import encoding, schema

logger = logging.getLogger(__name__)

CLIPPER, SCALER, METRICS = "gradient_clipper", "grad_scaler", "gradient_clipping_metrics"


def save(pipeline: Pipeline, scaler: Any, epoch: EpochTally) -> Dict[str, Any]:
    """Returns the keys that we add to the trainer's state."""
    totals = {key: getattr(epoch, key) for key in schema.EPOCH_KEYS}
    rest = {**pipeline.state_dict(), "epoch": encoding.dumps(totals, "The epoch's metrics")}
    saved = {CLIPPER: rest.pop("clipper"), METRICS: rest}
    if amp.is_enabled(scaler):
        saved[SCALER] = {"format_version": schema.RULE_FORMAT, "state": scaler.state_dict()}
    return saved


def load(saved: Dict[str, Any], pipeline: Pipeline, scaler: Any) -> EpochTally:
    """Resumes the pipeline and the scaler from the trainer's state. Returns the epoch's tally."""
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
    """Warns a trainer without a block if its checkpoint was written with one."""
    if CLIPPER in saved:
        logger.warning(
            "The checkpoint was written with a gradient clipper, but this trainer has no "
            "gradient_clipper, so training goes on without it."
        )


@contextmanager
def watching(checkpointer: Optional[Checkpointer]) -> Iterator[List[Dict[str, Any]]]:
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


def path_of(checkpointer: Checkpointer, epochs: int, batches: int) -> str:
    """Returns the file that holds the model's weights in a checkpoint."""
    return str(checkpointer._model_state_path(epochs, batches))


def spare_the_good_one(checkpointer: Checkpointer, pipeline: Pipeline) -> None:
    """Makes the checkpointer's own rotation pass over the last good checkpoint."""

    def remove(stock: Callable, epochs: int, batches: int) -> None:
        if pipeline.good_checkpoints.step_of(path_of(checkpointer, epochs, batches)) is None:
            with patched(os, "remove", partial(_remove_if_of, f"_e{epochs}_b{batches}")):
                stock(epochs, batches)

    Patch(checkpointer, "_remove_checkpoint", remove)


def _remove_if_of(position: str, remove: Callable, path: str, **kwargs: Any) -> None:
    """
    Removes a file only if it is of the checkpoint at `position`.

    AllenNLP removes by prefix, so a late removal of batch 10 would take batch 100 with it.
    """
    if not re.search(rf"_state{position}\d", os.path.basename(path)):
        remove(path, **kwargs)
