"""Says in one line what is being trained."""

import logging
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Iterable, List

import torch
import torch.distributed as dist
from torch import Tensor

from allennlp_clip.gradients.ranks.sharding import is_distributed
from allennlp_clip.results import StepRecord

if TYPE_CHECKING:
    from allennlp_clip.pipeline import Pipeline

logger = logging.getLogger(__name__)


def show(pipeline: "Pipeline", record: StepRecord) -> None:
    """Logs the line, or prints it where nobody has set up logging to show or to hide it."""
    line = _line(pipeline, record)
    if logger.isEnabledFor(logging.INFO) or logging.getLogger("allennlp_clip").level:
        logger.info("%s", line)
    elif logger.isEnabledFor(logging.WARNING):
        with suppress(OSError):  # It may be a file on a full disk.
            print(line, file=sys.stderr)


def _line(pipeline: "Pipeline", record: StepRecord) -> str:
    """Returns the line: the weights, their precision, the optimizer, the block and the ranks."""
    setup, module = pipeline.setup, pipeline.module
    in_model: List[Tensor] = list(module.parameters()) if module is not None else []
    engine = pipeline.training.engine if pipeline.training is not None else None
    held = getattr(engine, "trained", setup.found.tensors if setup is not None else in_model)
    trained = [p for p in held if p.requires_grad]
    if module is None and setup is not None:
        in_model = [*held, *setup.found.unowned]
    total = max(_count(in_model), _count(trained))
    dtypes = sorted({str(p.dtype).partition(".")[2] for p in trained})
    precision = " and ".join(dtypes) + (" with a loss scale" if record.is_scaled else "")
    optimizer = setup.optimizers.name if setup is not None else "a fused back pass"
    ranks = dist.get_world_size() if is_distributed() else 1
    stages = pipeline.ranks.stages
    weights = f"weights in this one of {stages} stages" if stages > 1 else "weights"
    return (
        f"Training {_count(trained):,} of {total:,} {weights}, in {precision or 'no precision'}, "
        f"under {optimizer} and {pipeline.clipper!r}, on {ranks} rank{'s' if ranks > 1 else ''}."
    )


def _count(parameters: Iterable[Tensor]) -> int:
    """Counts whole tensors, also where ZeRO 3 leaves only an empty one on each rank."""
    real = (p for p in parameters if not torch.nn.parameter.is_lazy(p))
    return sum(getattr(p, "ds_numel", None) or p.numel() for p in real)
