"""Finds out how gradients are spread over processes."""

from functools import reduce
from typing import Any, FrozenSet, List, NamedTuple, Optional, Sequence, Union

import torch.distributed as dist
from torch import Tensor

from allennlp_clip.gradients.optim.optimizers import Optimizers, owned
from allennlp_clip.gradients.ranks import fsdp1
from allennlp_clip.gradients.ranks.exchange import Groups, size_of
from allennlp_clip.gradients.tensors.compat import is_dtensor
from allennlp_clip.registry import ConfigurationError


class Replicas(NamedTuple):
    """Declares that every rank of `group` holds the same gradients, as under DDP."""

    group: Any = None


class Shards(NamedTuple):
    """Declares that each gradient is this rank's piece of one that is spread over `group`."""

    group: Any = None
    engine: str = "process_group="
    """What made the shards, for messages."""
    mixes_parameters: bool = True
    """Whether one tensor may hold pieces of several of the model's parameters."""


Declared = Union[Replicas, Shards, None]


class Stages(NamedTuple):
    """Declares that each rank of `group` holds other layers, as under pipeline parallelism."""

    group: Any
    within: Declared = None
    """The replicas or shards of one stage. DDP, FSDP and DTensors are recognised without it."""


class Sharding(NamedTuple):
    """How each gradient is spread over a group of processes."""

    groups: Groups
    """The processes that decide together."""
    pieces: List[int]
    """For each parameter, the number of distinct pieces in the group. 1 means replicated."""
    engine: Optional[str] = None
    """What cuts tensors into shards, for messages. None where every tensor is whole."""
    mixes_parameters: bool = False
    elsewhere: Sequence[int] = ()
    """The positions of whole gradients that only another rank has in their final form."""
    has_all_replicas: bool = False
    """Whether it is known that no rank outside the group holds the same weights."""
    stages: int = 1
    """How many ranks of a pipeline hold different layers."""

    @property
    def is_split(self) -> bool:
        """Whether some ranks hold weights that others lack."""
        return self.engine is not None or self.stages > 1


class Span(NamedTuple):
    """Some ranks, with the process groups that reach them all."""

    groups: Groups
    ranks: FrozenSet[int]

    @classmethod
    def of(cls, *groups: Any) -> "Span":
        """Returns the span of a group. For several, `ranks` has only those that they list."""
        return cls(groups, frozenset().union(*map(_ranks, groups)))

    def joined(self, other: "Span") -> "Span":
        """Returns a span that covers both, with as few groups as can be."""
        if other.ranks <= self.ranks:
            return self
        if self.ranks <= other.ranks:
            return other
        groups = self.groups + other.groups
        if self.crosses(other) and size_of(groups) < dist.get_world_size():
            return Span(groups, self.ranks | other.ranks)
        return Span.of(None)

    def crosses(self, other: "Span") -> bool:
        """Returns whether the two share only this rank, as two dimensions of a mesh do."""
        return len(self.ranks & other.ranks) == 1


class _Spread(NamedTuple):
    span: Span
    pieces: int
    engine: str
    mixes_parameters: bool


def is_distributed() -> bool:
    """Returns whether a process group has been started."""
    return dist.is_available() and dist.is_initialized()


def says_it_is_sharded(parameter: Tensor) -> bool:
    """Returns whether a parameter is a DTensor, or carries one of FSDP's marks."""
    marks = ("_fsdp_flattened", "_is_flat_param", "_is_sharded")
    return is_dtensor(parameter) or any(map(vars(parameter).get, marks))


def place_like_their_weights(parameters: Sequence[Any]) -> None:
    """
    Redistributes each DTensor's gradient as its weights are.

    A DTensor's Partial gradient is a term of a sum, whose norm no local value can give.
    """
    for parameter in filter(is_dtensor, parameters):
        if parameter.grad is not None and tuple(parameter.grad.placements) != tuple(
            parameter.placements
        ):
            parameter.grad = parameter.grad.redistribute(
                parameter.device_mesh, parameter.placements
            )


def refuse_deepspeed(parameters: Sequence[Tensor]) -> None:
    """Refuses DeepSpeed's parameters, whose gradients are not in `.grad`."""
    if any("ds_id" in vars(p) or "_hp_mapping" in vars(p) for p in parameters):
        raise ConfigurationError(
            "These parameters belong to DeepSpeed, whose ZeRO and bf16 optimizers keep the "
            "gradients elsewhere than in .grad, so nothing would be clipped. Use "
            "allennlp_clip.frameworks.deepspeed.attach(block, engine)."
        )


def find_sharding(
    names: Sequence[str], parameters: Sequence[Tensor], optimizers: Optimizers, declared: Any
) -> Optional[Sharding]:
    """
    Works out how the parameters are spread over the ranks, or returns `None` if nothing says.

    For a distributed run. It reads parameters and not gradients, so a rank that has no gradient
    gets the same answer.
    """
    refuse_deepspeed(parameters)
    if declared is not None and not isinstance(declared, (Replicas, Shards)):
        declared = Shards(declared)
    spreads = [_spread(name, parameter, declared) for name, parameter in zip(names, parameters)]
    oss = optimizers.fairscale_oss
    if oss:
        if any(spreads) or isinstance(declared, Shards):
            raise ConfigurationError(
                "The gradient clipper cannot clip shards under fairscale's OSS. Use OSS with DDP "
                "or ShardedDDP alone, and leave process_group= out."
            )
        # ShardedDDP reduces each gradient only on the rank that steps it.
        here = set(map(id, owned([optimizer.optim for optimizer in oss])))
        group = oss[0].group
        theirs = set(map(id, owned(oss))) - here
        elsewhere = [i for i, parameter in enumerate(parameters) if id(parameter) in theirs]
        return Sharding((group,), [1] * len(parameters), elsewhere=elsewhere, has_all_replicas=True)

    if isinstance(declared, Shards):
        size = dist.get_world_size(declared.group)
        own = _Spread(Span.of(declared.group), size, declared.engine, declared.mixes_parameters)
        _check_same_ranks(own, spreads)
        spreads = [spread or own for spread in spreads]
    known = [spread for spread in spreads if spread is not None]
    if not known:
        if declared is None:
            return None
        return Sharding((declared.group,), [1] * len(spreads), has_all_replicas=True)
    span = _covering_span(known)
    if isinstance(declared, Replicas):
        span = span.joined(Span.of(declared.group))
    return Sharding(
        span.groups,
        [spread.pieces if spread else 1 for spread in spreads],
        " and ".join(sorted({spread.engine for spread in known})),
        any(spread.mixes_parameters for spread in known),
        has_all_replicas=isinstance(declared, Replicas),
    )


def _check_same_ranks(declared: _Spread, spreads: Sequence[Optional[_Spread]]) -> None:
    known = [spread for spread in spreads if spread is not None]
    if known and _covering_span(known).ranks != declared.span.ranks:
        raise ConfigurationError(
            f"process_group= has ranks {sorted(declared.span.ranks)}, but {known[0].engine} "
            f"spreads parameters over {sorted(_covering_span(known).ranks)}, so the gradient "
            "clipper cannot tell shards from replicas. Leave process_group= out if only "
            f"{known[0].engine} shards the model."
        )


def _covering_span(spreads: Sequence[_Spread]) -> Span:
    return reduce(Span.joined, dict.fromkeys(spread.span for spread in spreads))


def _ranks(group: Any) -> FrozenSet[int]:
    if group is None or group is dist.group.WORLD:
        return frozenset(range(dist.get_world_size()))
    return frozenset(dist.distributed_c10d._pg_group_ranks[group])  # Also there in torch 1.12.


def _spread(name: str, parameter: Tensor, declared: Declared) -> Optional[_Spread]:
    if not says_it_is_sharded(parameter):
        return None
    if is_dtensor(parameter):
        return _dtensor_spread(name, parameter)
    if vars(parameter).get("_is_sharded"):
        return _fairscale_spread(name, parameter, None if declared is None else declared.group)
    return _fsdp1_spread(name, parameter)


def _dtensor_spread(name: str, parameter: Any) -> _Spread:
    mesh = parameter.device_mesh
    pieces = 1
    for dimension, placement in enumerate(parameter.placements):
        if placement.is_partial():
            raise ConfigurationError(
                f"The gradient clipper cannot clip the DTensor {name!r}, whose placement is "
                f"{placement}. Only Shard and Replicate are allowed."
            )
        if not placement.is_replicate():
            pieces *= mesh.size(dimension)
    return _Spread(_span_of_mesh(mesh), pieces, "DTensor", False)


def _span_of_mesh(mesh: Any) -> Span:
    if mesh.ndim == 1:
        return Span.of(mesh.get_group())
    if mesh.size() == dist.get_world_size():
        return Span.of(None)
    return Span(tuple(map(mesh.get_group, range(mesh.ndim))), frozenset(mesh.mesh.ravel().tolist()))


def _fairscale_spread(name: str, parameter: Tensor, group: Any) -> _Spread:
    """
    Describes a parameter of fairscale's FSDP.

    fairscale's parameters do not name their group, but their padded size tells its size.
    """
    ranks = dist.get_world_size(group)
    padded = vars(parameter).get("_full_param_padded")
    if padded is not None and padded.numel() != ranks * parameter.numel():
        raise ConfigurationError(
            f"fairscale's FSDP shards {name!r} over {padded.numel() // parameter.numel()} ranks, "
            f"and not over {ranks}. Pass its group to the gradient clipper as process_group=."
        )
    return _Spread(Span.of(group), ranks, "fairscale FSDP", True)


def _fsdp1_spread(name: str, parameter: Tensor) -> _Spread:
    """Describes a parameter of torch's first FSDP, or refuses one that cannot be clipped."""
    shard_info = fsdp1.shard_info(parameter)
    if shard_info is None:
        raise ConfigurationError(
            f"The gradient clipper cannot tell how FSDP shards {name!r}. It supports the FSDP of "
            "torch 2.1 and later, and must be called once before any gc.freeze()."
        )
    if shard_info.over_tensor_parallelism:
        raise ConfigurationError(
            f"The gradient clipper cannot clip FSDP1 over tensor parallelism: {name!r} no longer "
            "says which of its elements are shards. Use fully_shard (FSDP2) in place of FSDP1."
        )
    span = Span.of(shard_info.group)
    return _Spread(span, shard_info.pieces, "FSDP", shard_info.mixes_parameters)
