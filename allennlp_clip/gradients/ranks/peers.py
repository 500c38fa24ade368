"""The ranks that decide together with this one."""

from typing import Any, List, Optional

import torch
import torch.distributed as dist

from allennlp_clip.gradients.ranks.sharding import Replicas, Sharding, is_distributed


def replicas_of(model: Any) -> Optional[Replicas]:
    """The group of the DDP wrapper in `model`, if it has one."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    ddp = (each for each in modules if isinstance(each, torch.nn.parallel.DistributedDataParallel))
    return next((Replicas(each.process_group) for each in ddp), None)


def is_first(sharding: Optional[Sharding]) -> bool:
    """Whether this rank writes the run's files."""
    return not is_distributed() or dist.get_rank() == 0


def from_each(sharding: Optional[Sharding], value: Any) -> List[Any]:
    """Every peer's `value`, in the order of their ranks."""
    if sharding is None:
        return [value]
    found = [None] * dist.get_world_size(sharding.group)
    dist.all_gather_object(found, value, sharding.group)
    return found
