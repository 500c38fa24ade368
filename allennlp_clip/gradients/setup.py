"""What stays the same from step to step: the parameters, their optimizers and their ranks."""

from functools import cached_property
from typing import Any, Dict, List, NamedTuple, Optional

import torch
import torch.distributed as dist

from allennlp_clip.gradients.optim.optimizers import OptimizerGroup, Optimizers, as_list, owned
from allennlp_clip.gradients.optim.parameters import (
    Model,
    Names,
    Parameters,
    collect,
    come_from_ddp,
    everything_trained,
)
from allennlp_clip.gradients.optim.rates import Rates
from allennlp_clip.gradients.ranks import peers
from allennlp_clip.gradients.ranks.sharding import Sharding, Stages, find_sharding, is_distributed
from allennlp_clip.gradients.ranks.stages import Stage, StageDirectory, check_groups
from allennlp_clip.gradients.tensors.views import stored_values
from allennlp_clip.registry import ConfigurationError


class Layout(NamedTuple):
    """What a rule must know about the parameters to tell whether it can be right on them."""

    names: Names
    """The names of all the model's parameters, frozen ones too."""
    named: bool
    """Whether the names are real. Those of bare parameters are only their positions."""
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
        self._own = found = collect(self.parameters, self.optimizers.given)
        self._own_sharding: Optional[Sharding] = None
        self._groups_of_stages: Optional[List[OptimizerGroup]] = None
        self.name_prefix = ""
        """What the names of this rank's parameters and modules begin with, under `Stages`."""
        self.shares_loss = False
        """Whether the gradients are DDP's, so that only the loss has to be exchanged."""
        if is_distributed():
            declared = peers.with_replicas(process_group, parameters)
            within = declared.within if isinstance(declared, Stages) else declared
            sharding = find_sharding(found.names, found.tensors, self.optimizers, within)
            self._own_sharding = sharding
            if isinstance(declared, Stages):
                check_groups(declared, sharding)
            else:
                self.shares_loss = sharding is None and come_from_ddp(self.parameters)
        elif isinstance(process_group, Stages):
            raise ConfigurationError(
                "process_group= is Stages, but torch.distributed has not been started. Call "
                "init_process_group() first, or leave process_group= out."
            )
        self._take(found, self._own_sharding)

    def meet_other_stages(self, directory: StageDirectory) -> None:
        """Adds the parameters and the rates of any other `Stages`. Call it on every step."""
        own, declared = self._own, self.process_group
        if not isinstance(declared, Stages):
            return
        groups = self.optimizers.describe_groups(self._position_of, self.optimizers.rates())
        stage = Stage.of(own, self._own_sharding, groups)
        rates = [group.rate for group in groups]
        if directory.update(declared, stage, rates, self.ranks.device) or self.found is own:
            self._take(directory.parameters(own), directory.sharding(self._own_sharding))
            self.name_prefix = directory.own_prefix
        self._groups_of_stages = directory.groups()
        self.optimizers.highest_rate_elsewhere = directory.highest_rate_elsewhere()

    def optimizer_groups(self, rates: Rates) -> List[OptimizerGroup]:
        """Returns the optimizers' groups, by position in `found`."""
        if self._groups_of_stages is not None:
            return self._groups_of_stages
        return self.optimizers.describe_groups(self._position_of, rates)

    def has_finite_weights_here(self) -> bool:
        """Returns whether all of this rank's weights are finite."""
        weights = (stored_values(p.detach()) for p in self.found.tensors if p.is_floating_point())
        sums = (weight.sum(dtype=torch.float32) for weight in weights if weight.element_size() > 1)
        return all(total.isfinite() for total in sums)

    @cached_property
    def _position_of(self) -> Dict[int, int]:
        return {id(parameter): i for i, parameter in enumerate(self._own.tensors)}

    def _take(self, found: Parameters, sharding: Optional[Sharding]) -> None:
        self.found = found
        has_unknown_peers = not self.shares_loss and peers.may_have_others(sharding)
        is_first = sharding is None or not any(map(dist.get_rank, sharding.groups))
        self.ranks = peers.Ranks(sharding, found.tensors[0].device, has_unknown_peers, is_first)
        engine, mixes = (sharding.engine, sharding.mixes_parameters) if sharding else (None, False)
        self.layout = Layout(found.all_names, found.named, engine, mixes)


class ModelSetup(Setup):
    """
    The `Setup` of a whole model, which a pipeline keeps until `fits` says that it has changed.
    """

    def __init__(self, model: Model, optimizer: Any, declared: Any) -> None:
        self._ddp_wrappers = peers.ddp_wrappers(model)
        self._key = self._key_of(model, optimizer, declared)
        group = peers.with_replicas(declared, model)
        parameters = everything_trained(model, optimizer)
        super().__init__(parameters, optimizer, None if self.is_joining else group)

    @property
    def is_joining(self) -> bool:
        """Whether DDP's `join()` is on. A rank that has finished then answers only DDP itself."""
        return any(wrapper._join_config.enable for wrapper in self._ddp_wrappers)

    def fits(self, model: Model, optimizer: Any, declared: Any) -> bool:
        """Returns whether these are still the same model, parameters, optimizers and ranks."""
        return self._key == self._key_of(model, optimizer, declared)

    def _key_of(self, model: Model, optimizer: Any, declared: Any) -> tuple:
        given = as_list(optimizer)
        objects = list(map(id, (model, *given, *owned(given))))
        return objects, declared, self.is_joining, is_distributed()
