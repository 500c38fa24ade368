"""What stays the same from step to step: the parameters, their optimizers and their ranks."""

from typing import Any, NamedTuple, Optional

import torch
import torch.distributed as dist

from allennlp_clip.gradients.optim.optimizers import Optimizers, as_list, owned
from allennlp_clip.gradients.optim.parameters import (
    Model,
    Names,
    collect,
    come_from_ddp,
    everything_trained,
)
from allennlp_clip.gradients.ranks import peers
from allennlp_clip.gradients.ranks.sharding import Sharding, find_sharding, is_distributed
from allennlp_clip.gradients.tensors.views import stored_values


class Layout(NamedTuple):
    """What a rule must know about the parameters to tell whether it can be right on them."""

    names: Names
    """Those of the whole model, frozen parameters too."""
    named: bool
    """False where the caller gave bare parameters, and the names are only positions."""
    engine: Optional[str]
    """What cuts the tensors into shards, if anything."""
    mixes_parameters: bool
    """Whether one tensor may hold pieces of several parameters."""


class Setup:
    """The parameters, optimizers and ranks of a call to a clipper, inspected."""

    def __init__(self, parameters: Any, optimizer: Any = None, process_group: Any = None) -> None:
        self.parameters = list(parameters) if hasattr(parameters, "__next__") else parameters
        self.process_group = process_group
        self.optimizers = Optimizers(optimizer)
        self.found = found = collect(self.parameters, self.optimizers.given)
        sharding: Optional[Sharding] = None
        self.shares_loss = has_unknown_peers = False
        """Whether the gradients are DDP's, so that only the loss has to be exchanged."""
        if is_distributed():
            declared = peers.replicas_of(parameters) if process_group is None else process_group
            sharding = find_sharding(found.names, found.tensors, self.optimizers, declared)
            self.shares_loss = sharding is None and come_from_ddp(self.parameters)
            has_unknown_peers = not self.shares_loss and peers.may_have_others(sharding)
        self.ranks = peers.Ranks(sharding, found.tensors[0].device, has_unknown_peers)
        engine, mixes = (sharding.engine, sharding.mixes_parameters) if sharding else (None, False)
        self.layout = Layout(found.all_names, found.named, engine, mixes)

    def has_finite_weights_here(self) -> bool:
        """Returns whether all of this rank's weights are finite."""
        weights = (stored_values(p.detach()) for p in self.found.tensors if p.is_floating_point())
        sums = (weight.sum(dtype=torch.float32) for weight in weights if weight.element_size() > 1)
        return all(total.isfinite() for total in sums)


class ModelSetup(Setup):
    """
    The `Setup` of a whole model, which a pipeline keeps until `fits` says that it has changed.
    """

    def __init__(self, model: Model, optimizer: Any, declared: Any) -> None:
        self._ddp_wrappers = peers.ddp_wrappers(model)
        self._key = self._key_of(model, optimizer, declared)
        group = peers.replicas_of(model) if declared is None else declared
        parameters = everything_trained(model, optimizer)
        super().__init__(parameters, optimizer, None if self.is_joining else group)
        if self.ranks.sharding is not None:
            is_first = not any(map(dist.get_rank, self.ranks.sharding.groups))
            self.ranks = self.ranks._replace(is_first=is_first)

    @property
    def is_joining(self) -> bool:
        """Whether DDP's `join()` is on."""
        return peers.is_joining(self._ddp_wrappers)

    def fits(self, model: Model, optimizer: Any, declared: Any) -> bool:
        """Returns whether these are still the same model, parameters, optimizers and ranks."""
        return self._key == self._key_of(model, optimizer, declared)

    def _key_of(self, model: Model, optimizer: Any, declared: Any) -> tuple:
        given = as_list(optimizer)
        objects = list(map(id, (model, *given, *owned(given))))
        return objects, declared, self.is_joining, is_distributed()
