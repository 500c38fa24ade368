"""Finds out how gradients are spread over processes."""

from typing import Any, FrozenSet, List, NamedTuple, Optional, Sequence, Union

import torch.distributed as dist
from torch import Tensor

from allennlp_clip.gradients.optim.optimizers import Optimizers, owned
from allennlp_clip.gradients.ranks import fsdp1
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


class Sharding(NamedTuple):
    """How each gradient is spread over a group of processes."""

    group: Any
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


class _Spread(NamedTuple):
    group: Any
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
        group, theirs = oss[0].group, set(map(id, owned(oss))) - here
        elsewhere = [i for i, parameter in enumerate(parameters) if id(parameter) in theirs]
        return Sharding(group, [1] * len(parameters), elsewhere=elsewhere, has_all_replicas=True)

    if isinstance(declared, Shards):
        size = dist.get_world_size(declared.group)
        own = _Spread(declared.group, size, declared.engine, declared.mixes_parameters)
        _check_same_ranks(own, spreads)
        spreads = [spread or own for spread in spreads]
    known = [spread for spread in spreads if spread is not None]
    if not known:
        pieces = [1] * len(spreads)
        return None if declared is None else Sharding(declared.group, pieces, has_all_replicas=True)
    group = _covering_group(known)
    if isinstance(declared, Replicas) and not _ranks(declared.group) <= _ranks(group):
        group = declared.group if _ranks(group) < _ranks(declared.group) else dist.group.WORLD
    return Sharding(
        group,
        [spread.pieces if spread else 1 for spread in spreads],
        " and ".join(sorted({spread.engine for spread in known})),
        any(spread.mixes_parameters for spread in known),
        has_all_replicas=isinstance(declared, Replicas),
    )


def _check_same_ranks(declared: _Spread, spreads: Sequence[Optional[_Spread]]) -> None:
    known = [spread for spread in spreads if spread is not None]
    if known and _ranks(_covering_group(known)) != _ranks(declared.group):
        raise ConfigurationError(
            f"process_group= has ranks {sorted(_ranks(declared.group))}, but {known[0].engine} "
            f"spreads parameters over {sorted(_ranks(_covering_group(known)))}, so the gradient "
            "clipper cannot tell shards from replicas. Leave process_group= out if only "
            f"{known[0].engine} shards the model."
        )


def _covering_group(spreads: Sequence[_Spread]) -> Any:
    groups = {id(spread.group): spread.group for spread in spreads}
    if len(groups) == 1:
        return spreads[0].group
    by_ranks = {_ranks(group): group for group in groups.values()}
    return by_ranks.get(frozenset().union(*by_ranks), dist.group.WORLD)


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
    if mesh.ndim > 1 and mesh.size() != dist.get_world_size():
        raise ConfigurationError(
            f"The gradient clipper cannot clip the DTensor {name!r}: its mesh has {mesh.ndim} "
            "dimensions but leaves some processes out. Use a 1-D mesh, or one of all ranks."
        )
    pieces = 1
    for dimension, placement in enumerate(parameter.placements):
        if placement.is_partial():
            raise ConfigurationError(
                f"The gradient clipper cannot clip the DTensor {name!r}, whose placement is "
                f"{placement}. Only Shard and Replicate are allowed."
            )
        if not placement.is_replicate():
            pieces *= mesh.size(dimension)
    group = mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD
    return _Spread(group, pieces, "DTensor", False)


def _fairscale_spread(name: str, parameter: Tensor, group: Any) -> _Spread:
    """
    Describes a parameter of fairscale's FSDP.

    fairscale's parameters do not name their group, but their padded size tells its size.
    """
    ranks, padded = dist.get_world_size(group), vars(parameter).get("_full_param_padded")
    if padded is not None and padded.numel() != ranks * parameter.numel():
        raise ConfigurationError(
            f"fairscale's FSDP shards {name!r} over {padded.numel() // parameter.numel()} ranks, "
            f"and not over {ranks}. Pass its group to the gradient clipper as process_group=."
        )
    return _Spread(group, ranks, "fairscale FSDP", True)


def _fsdp1_spread(name: str, parameter: Tensor) -> _Spread:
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
    return _Spread(shard_info.group, shard_info.pieces, "FSDP", shard_info.mixes_parameters)
