"""What the trainer's checkpoint holds beyond AllenNLP's own keys."""

import logging
from contextlib import contextmanager
from typing import Any, Dict, Iterator, List

from allennlp_clip.clippers.base import GradientClipper
from allennlp_clip.clippers.state import FORMAT_VERSION, check_version
from allennlp_clip.reporting.recorder import Recorder

logger = logging.getLogger(__name__)

CLIPPER, SCALER, METRICS = "gradient_clipper", "grad_scaler", "gradient_clipping_metrics"


def save(clipper: GradientClipper, scaler: Any, recorder: Recorder) -> Dict[str, Any]:
    saved = {
        CLIPPER: clipper.state_dict(),
        METRICS: {"format_version": FORMAT_VERSION, **recorder.save()},
    }
    if scaler is not None and scaler.is_enabled():
        saved[SCALER] = {"format_version": FORMAT_VERSION, "state": scaler.state_dict()}
    return saved


def load(saved: Dict[str, Any], clipper: GradientClipper, scaler: Any, recorder: Recorder) -> None:
    if CLIPPER not in saved:
        logger.warning(
            "The checkpoint was written without a gradient clipper, so the clipper's history "
            "starts empty."
        )
        return
    clipper.load_state_dict(saved[CLIPPER])
    if METRICS in saved:
        check_version(saved[METRICS], "the clipping metrics")
        recorder.load(saved[METRICS])
    if SCALER in saved and scaler is not None:
        check_version(saved[SCALER], "the gradient scaler")
        scaler.load_state_dict(saved[SCALER]["state"])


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
    if checkpointer is None:
        yield loaded
        return
    stock, shadowed = checkpointer.load_checkpoint, "load_checkpoint" in vars(checkpointer)

    def load_checkpoint() -> Any:
        state = stock()
        if state is not None:
            loaded.append(state[1])
        return state

    checkpointer.load_checkpoint = load_checkpoint
    try:
        yield loaded
    finally:
        del checkpointer.load_checkpoint
        if shadowed:
            checkpointer.load_checkpoint = stock
