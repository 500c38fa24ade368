"""
Recognises a stage of `torch.distributed.pipelining` that has not been declared with `Stages`.

Nothing on a module points to its stage, so the stages are looked for among all live objects, and
only in a process that has imported them.
"""

import gc
import logging
import sys
from typing import Sequence

from torch import Tensor

from allennlp_clip.registry import ConfigurationError

logger = logging.getLogger(__name__)

_FIX = "Pass process_group=allennlp_clip.Stages(group) on every rank, with the pipeline's group."


def refuse_a_stage(parameters: Sequence[Tensor]) -> None:
    """Refuses parameters that are one of several stages of a pipelined model."""
    base = getattr(
        sys.modules.get("torch.distributed.pipelining.stage"), "_PipelineStageBase", None
    )
    if base is None:
        return
    own = set(map(id, parameters))
    for candidate in gc.get_objects():
        is_stage = base in type(candidate).__mro__ and getattr(candidate, "group_size", 1) > 1
        if is_stage and not own.isdisjoint(map(id, candidate.submod.parameters())):
            raise ConfigurationError(
                f"These parameters are stage {candidate.stage_index} of {candidate.num_stages} "
                "under torch.distributed.pipelining, so their norm is only a part of the model's. "
                + _FIX
            )
    if gc.get_freeze_count():
        logger.warning(
            "torch.distributed.pipelining is in use, and gc.freeze() hides whether these "
            "parameters are one of its stages. If they are, the stage is being clipped alone. %s",
            _FIX,
        )
