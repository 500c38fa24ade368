"""The ranks that decide together with this one."""

from contextlib import nullcontext
from typing import Any, List, Optional

import torch
import torch.distributed as dist

from allennlp_clip.gradients.ranks.sharding import Replicas, Sharding, is_distributed


def replicas_of(model: Any) -> Optional[Replicas]:
    """The group of the DDP wrapper in `model`, if it has one."""
    return next((Replicas(each.process_group) for each in ddp_wrappers(model)), None)


def ddp_wrappers(model: Any) -> List[Any]:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return [each for each in modules if isinstance(each, torch.nn.parallel.DistributedDataParallel)]


def is_joining(wrappers: List[Any]) -> bool:
    """Under DDP's `join()`, a rank that has run out of data answers only DDP's own collectives."""
    return any(each._join_config.enable for each in wrappers)


def may_have_others(sharding: Optional[Sharding]) -> bool:
    """Whether the job has ranks of which nothing is known."""
    if not is_distributed() or (sharding is not None and sharding.has_all_replicas):
        return False
    return (dist.get_world_size(sharding.group) if sharding else 1) < dist.get_world_size()


def is_first(sharding: Optional[Sharding]) -> bool:
    """Whether this rank writes the run's files."""
    return sharding is None or dist.get_rank(sharding.group) == 0


def from_each(sharding: Optional[Sharding], device: torch.device, value: Any) -> List[Any]:
    """Every peer's `value`, in the order of their ranks."""
    if sharding is None:
        return [value]
    found = [None] * dist.get_world_size(sharding.group)
    # NCCL would use the current device, which is the same on all ranks without `set_device`.
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        dist.all_gather_object(found, value, sharding.group)
    return found


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0
