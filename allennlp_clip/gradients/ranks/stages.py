"""
Joins the stages of a pipelined model into one model, as far as the clipper can see.

Each rank lists the parameters of all stages in the same order, with an empty stand-in for those
that it does not hold. From there on they are like shards of which only one stage has a piece.
"""

import math
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from allennlp_clip.gradients.optim.optimizers import OptimizerGroup
from allennlp_clip.gradients.optim.parameters import Names, Parameters
from allennlp_clip.gradients.ranks.exchange import Exchange, Groups, from_each, host_or, size_of
from allennlp_clip.gradients.ranks.sharding import Sharding, Span, Stages, is_distributed
from allennlp_clip.gradients.tensors.units import unit_count
from allennlp_clip.registry import ConfigurationError


class Stage(NamedTuple):
    """What one stage tells the others about itself. It holds no tensor and no process group."""

    names: Names
    all_names: Names
    named: bool
    unit_counts: List[int]
    sharding: Sharding
    """How the stage itself is spread over ranks, without the process groups."""
    ranks: int
    groups: List[OptimizerGroup]
    """The optimizer's groups without their rates, which change on most steps."""

    @classmethod
    def of(
        cls, found: Parameters, sharding: Optional[Sharding], groups: Sequence[OptimizerGroup]
    ) -> "Stage":
        """Describes this rank's stage."""
        sharding = sharding or Sharding((), [1] * len(found.names))
        return cls(
            found.names,
            found.all_names,
            found.named,
            list(map(unit_count, found.tensors)),
            sharding._replace(groups=()),
            size_of(sharding.groups),
            [group._replace(rate=None, settings=_plain(group.settings)) for group in groups],
        )


class StageDirectory:
    """What this rank knows of all stages. They all call `update` on every step."""

    def __init__(self) -> None:
        self._stages: List[Stage] = []
        self._rates: List[Optional[float]] = []
        self._group: Groups = ()
        """The stages' process group, once they have met."""
        self._own = 0
        self._stand_ins: List[List[Tensor]] = []

    def __reduce__(self) -> Any:
        return StageDirectory, ()

    def update(
        self, declared: Stages, own: Stage, rates: Sequence[Optional[float]], device: torch.device
    ) -> bool:
        """
        Exchanges the stages' learning rates in one all-reduce, which also tells whether any stage
        has changed. Only then do they describe themselves again. Returns whether they did.
        """
        is_known = declared.group in self._group
        is_changed = not is_known or own != self._stages[self._own]
        if is_known and not self._add_up(rates, is_changed, device):
            return False
        self._gather(declared, own, device)
        self._add_up(rates, False, device)
        return True

    @contextmanager
    def sharing_refusals(self, declared: Any) -> Iterator[None]:
        """Makes the other stages raise too if this one is refused, so that none is left waiting."""
        try:
            yield
        except (ConfigurationError, ValueError) as error:
            if isinstance(declared, Stages) and is_distributed():
                device = torch.device("cpu")
                if declared.group in self._group:
                    self._add_up([], True, device)
                self._group = ()
                from_each((declared.group,), f"On rank {dist.get_rank()}: {error}", device)
            raise

    def parameters(self, own: Parameters) -> Parameters:
        """Returns the whole model's parameters, given this stage's."""
        names: List[str] = []
        all_names: List[str] = []
        tensors: List[Tensor] = []
        for index, stage in enumerate(self._stages):
            prefix = self._prefix(index)
            names += [prefix + name for name in stage.names]
            all_names += [prefix + name for name in stage.all_names]
            tensors += own.tensors if index == self._own else self._stand_ins[index]
        named = all(stage.named for stage in self._stages)
        return own._replace(
            names=tuple(names), tensors=tensors, all_names=tuple(all_names), named=named
        )

    def sharding(self, within: Optional[Sharding]) -> Sharding:
        """Returns how the whole model is spread, given how this stage is."""
        groups = (*(within.groups if within else ()), *self._group)
        shardings = [stage.sharding for stage in self._stages]
        count = len(self._stages)
        engines = sorted({sharding.engine for sharding in shardings if sharding.engine})
        return Sharding(
            groups=(None,) if size_of(groups) == dist.get_world_size() else groups,
            pieces=[pieces * count for sharding in shardings for pieces in sharding.pieces],
            engine=" and ".join(engines) or None,
            mixes_parameters=any(sharding.mixes_parameters for sharding in shardings),
            elsewhere=[self._starts()[self._own] + i for i in shardings[self._own].elsewhere],
            has_all_replicas=all(sharding.has_all_replicas for sharding in shardings),
            stages=count,
        )

    def groups(self) -> List[OptimizerGroup]:
        """Returns the groups of every stage's optimizer, by position in the whole model."""
        groups = [
            group._replace(positions=[start + i for i in group.positions])
            for start, stage in zip(self._starts(), self._stages)
            for group in stage.groups
        ]
        return [group._replace(rate=rate) for group, rate in zip(groups, self._rates)]

    def highest_rate_elsewhere(self) -> Optional[float]:
        """Returns the highest learning rate of any other stage."""
        first, end = self._own_groups()
        others = self._rates[:first] + self._rates[end:]
        return max((rate for rate in others if rate is not None), default=None)

    @property
    def own_prefix(self) -> str:
        """What this stage's names begin with in the whole model."""
        return self._prefix(self._own)

    def _prefix(self, index: int) -> str:
        """Returns a prefix that keeps a stage's names apart, unless all stages' names differ."""
        names = [name for stage in self._stages for name in stage.all_names]
        return "" if len(set(names)) == len(names) else f"stage{index}."

    def _starts(self) -> List[int]:
        return [0, *accumulate(len(stage.names) for stage in self._stages)]

    def _own_groups(self) -> Tuple[int, int]:
        """Returns where this stage's groups begin and end among those of all stages."""
        first = sum(len(stage.groups) for stage in self._stages[: self._own])
        return first, first + len(self._stages[self._own].groups)

    def _add_up(
        self, rates: Sequence[Optional[float]], is_changed: bool, device: torch.device
    ) -> bool:
        """Takes in every stage's rates, and returns whether any stage has changed."""
        row = np.zeros(sum(len(stage.groups) for stage in self._stages))
        if not is_changed:
            row[slice(*self._own_groups())] = [math.nan if rate is None else rate for rate in rates]
        exchange = Exchange(self._group, host_or(device, *self._group))
        changes, *summed = exchange.add_up([is_changed], row).tolist()
        self._rates = [None if math.isnan(rate) else rate for rate in summed]
        return bool(changes)

    def _gather(self, declared: Stages, own: Stage, device: torch.device) -> None:
        """Exchanges the stages' descriptions, and makes stand-ins for the others' parameters."""
        self._group = ()
        stages = from_each((declared.group,), own, device)
        for stage in stages:
            if isinstance(stage, str):
                raise ConfigurationError(stage)
        sizes = [stage.ranks for stage in stages]
        if len(set(sizes)) > 1:
            raise ConfigurationError(
                f"The stages are spread over {sizes} ranks, but must each have as many. Give every "
                "stage its replicas or shards, as in Stages(group, within=Replicas(its_group))."
            )
        self._group, self._stages = (declared.group,), stages
        self._own = dist.get_rank(declared.group)
        self._stand_ins = [
            [torch.empty(count, 0, device=device) for count in stage.unit_counts]
            for stage in stages
        ]


def check_groups(declared: Stages, within: Optional[Sharding]) -> None:
    """Refuses a stage that is spread over ranks of other stages."""
    if within is None:
        return
    stages = Span.of(declared.group)
    own = Span.of(*within.groups)
    if not stages.crosses(own):
        raise ConfigurationError(
            f"Stages has the ranks {sorted(stages.ranks)}, but {sorted(stages.ranks & own.ranks)} "
            "hold copies or shards of one stage. Its group must have one rank of each stage, as "
            "mesh['pp'].get_group() does."
        )


def _plain(settings: dict) -> dict:
    """Returns the settings that are made of numbers and text."""
    return {key: value for key, value in settings.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (int, float, str))
