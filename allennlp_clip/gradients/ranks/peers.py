"""The ranks that decide together with this one."""

from typing import Any, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import torch
import torch.distributed as dist

from allennlp_clip.gradients.optim.parameters import Model
from allennlp_clip.gradients.ranks.exchange import Exchange, from_each, size_of
from allennlp_clip.gradients.ranks.sharding import Replicas, Sharding, Stages, is_distributed

_SAME_NORM = 0.001  # Averaged gradients are the same to the bit, but each rank rounds its own norm.


class Ranks(NamedTuple):
    """The processes that decide together. By default, that is this one alone."""

    sharding: Optional[Sharding] = None
    device: torch.device = torch.device("cpu")
    has_unknown_peers: bool = False
    """Whether ranks that we cannot see may hold copies of these weights."""
    is_first: bool = True
    """Whether this rank writes the run's files."""

    @property
    def stages(self) -> int:
        """How many ranks of a pipeline hold different layers."""
        return self.sharding.stages if self.sharding else 1

    def from_each(self, value: Any) -> List[Any]:
        """Returns every peer's `value`, in the same order on all of them."""
        if self.sharding is None:
            return [value]
        return from_each(self.sharding.groups, value, self.device)

    def unlike_the_others(self, norms: Optional[Tuple[Sequence, Sequence]]) -> List[int]:
        """
        Returns the positions at which this replica's gradient is not that of the others, given the
        norms on this rank and over all.
        """
        if self.sharding is None or self.sharding.is_split or self.sharding.elsewhere or not norms:
            return []
        own, shared = map(np.asarray, norms)
        with np.errstate(invalid="ignore"):
            differs = (own > 0) & (abs(own - shared) > _SAME_NORM * shared)
        return np.flatnonzero(differs).tolist()

    def mean(self, values: List[float]) -> Optional[float]:
        """
        Returns the mean of all ranks' values, or `None` if there are none or some are out of reach.
        """
        count = float(len(values))
        total = sum(values)
        if self.sharding is not None:
            exchange = Exchange(self.sharding.groups, self.device)
            count, total = exchange.add_up([count, total]).tolist()
        return float(total / count) if count and not self.has_unknown_peers else None


def with_replicas(declared: Any, model: Model) -> Any:
    """Returns what the user has declared, or else the replicas of a DDP wrapper in `model`."""
    if isinstance(declared, Stages):
        return declared._replace(within=with_replicas(declared.within, model))
    if declared is not None:
        return declared
    return next((Replicas(wrapper.process_group) for wrapper in ddp_wrappers(model)), None)


def ddp_wrappers(model: Model) -> List[Any]:
    """Returns every `DistributedDataParallel` in the model."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return [
        module
        for module in modules
        if isinstance(module, torch.nn.parallel.DistributedDataParallel)
    ]


def may_have_others(sharding: Optional[Sharding]) -> bool:
    """Returns whether the job has ranks of which nothing is known."""
    if not is_distributed() or (sharding is not None and sharding.has_all_replicas):
        return False
    return (size_of(sharding.groups) if sharding else 1) < dist.get_world_size()


def rank() -> int:
    """Returns this process's global rank, or 0 if it is alone."""
    return dist.get_rank() if is_distributed() else 0
