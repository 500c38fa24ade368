"""
Recognises a stage of `torch.distributed.pipelining`, where each rank has other parameters.

Nothing on a module points to its stage, so the stages are looked for among all live objects, and
only in a process that has imported them.
"""

import gc
import sys
from typing import Sequence

from torch import Tensor

from allennlp_clip.registry import ConfigurationError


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
                "under torch.distributed.pipelining, so their norm is only a part of the model's, "
                "and "
                "the gradient clipper cannot add up stages. Leave process_group= out, and use a "
                "rule that treats each parameter alone: 'value', 'agc', or a norm rule with scope "
                "'parameter'."
            )
