"""Finds out how gradients are spread over processes."""

import gc
import sys
import weakref
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

import torch.distributed as dist
from allennlp.common.checks import ConfigurationError
from torch import Tensor


class Sharding(NamedTuple):
    group: Any
    """The processes that decide together."""
    shards: List[int]
    """For each parameter, the number of distinct pieces in the group. 1 means replicated."""
    engine: Optional[str]
    """What shards the gradients, for messages. None where all are replicated."""
    flattened: bool
    """Whether a tensor here may mix several of the model's parameters."""


class Engine(NamedTuple):
    """What a caller knows about its parameters, for when they do not say it themselves."""

    group: Any
    name: Optional[str]
    """None where ordinary tensors are replicas, and otherwise what made them shards."""


class _Spread(NamedTuple):
    group: Any
    shards: int
    engine: str
    flattened: bool


# What FSDP1 said about each parameter, by id. An entry goes when its parameter does.
_fsdp_spreads: Dict[int, Tuple[weakref.ref, _Spread]] = {}


def local_part(tensor: Tensor) -> Tensor:
    if type(tensor) is Tensor or not _is_dtensor(tensor):
        return tensor
    local = tensor._local_tensor  # type: ignore[attr-defined]
    return local.wait() if hasattr(local, "wait") else local


def find_sharding(
    names: Sequence[str], parameters: Sequence[Tensor], engine: Optional[Engine]
) -> Optional[Sharding]:
    """Reads parameters and not gradients, so a rank that has no gradient gets the same answer."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    spreads = [_spread(name, parameter) for name, parameter in zip(names, parameters)]
    known = [spread for spread in spreads if spread is not None]
    if not known:
        if engine is None:
            return None
        shards = dist.get_world_size(engine.group) if engine.name else 1
        return Sharding(engine.group, [shards] * len(spreads), engine.name, bool(engine.name))

    groups = {id(spread.group): spread.group for spread in known}.values()
    members = {frozenset(_ranks(group)): group for group in groups}
    everyone = frozenset().union(*members)
    group = members.get(everyone, dist.group.WORLD)
    engines = " and ".join(sorted({spread.engine for spread in known}))
    pieces = [spread.shards if spread else 1 for spread in spreads]
    flattened = any(spread.flattened for spread in known)
    return Sharding(group, pieces, engines, flattened)


def _ranks(group: Any) -> Sequence[int]:
    if group is dist.group.WORLD:
        return range(dist.get_world_size())
    return dist.get_process_group_ranks(group)


def _spread(name: str, parameter: Tensor) -> Optional[_Spread]:
    if _is_dtensor(parameter):
        return _dtensor_spread(name, parameter)
    marks = vars(parameter)
    if marks.get("_fsdp_flattened") or marks.get("_is_flat_param"):
        return _fsdp_spread(name, parameter)
    if marks.get("_is_sharded"):
        return _Spread(dist.group.WORLD, dist.get_world_size(), "fairscale FSDP", True)
    return None


def _is_dtensor(tensor: Tensor) -> bool:
    return hasattr(type(tensor), "placements") and hasattr(tensor, "_local_tensor")


def _dtensor_spread(name: str, parameter: Any) -> _Spread:
    mesh, gradient = parameter.device_mesh, parameter.grad
    if gradient is not None and tuple(gradient.placements) != tuple(parameter.placements):
        # A Partial gradient is a term of a sum, whose norm no local figure can give.
        parameter.grad = gradient.redistribute(mesh, parameter.placements)
    if mesh.ndim > 1 and mesh.size() != dist.get_world_size():
        raise ConfigurationError(
            f"The gradient clipper cannot clip the DTensor '{name}': its mesh has {mesh.ndim} "
            "dimensions but leaves some processes out. Use a 1-D mesh, or one of all ranks."
        )
    shards = 1
    for dimension, placement in enumerate(parameter.placements):
        if placement.is_partial():
            raise ConfigurationError(
                f"The gradient clipper cannot clip the DTensor '{name}', whose placement is "
                f"{placement}. Only Shard and Replicate are allowed."
            )
        if not placement.is_replicate():
            shards *= mesh.size(dimension)
    group = mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD
    return _Spread(group, shards, "DTensor", False)


def _fsdp_spread(name: str, parameter: Tensor) -> _Spread:
    if id(parameter) not in _fsdp_spreads:
        _index_fsdp_handles()
    if id(parameter) not in _fsdp_spreads:
        raise ConfigurationError(
            f"The gradient clipper cannot tell how FSDP shards '{name}'. It supports the FSDP of "
            "torch 2.1 and later, and must be called once before any gc.freeze()."
        )
    return _fsdp_spreads[id(parameter)][1]


def _index_fsdp_handles() -> None:
    """
    FSDP1 keeps the process group and the strategy on a handle that its parameters do not point
    to. Guessing them would count replicas twice, so the handles are looked up, once.
    """
    module = sys.modules.get("torch.distributed.fsdp._flat_param")
    handle_type = getattr(module, "FlatParamHandle", None)
    for handle in gc.get_objects():
        if type(handle) is not handle_type or not hasattr(handle, "flat_param"):
            continue
        shards = handle.world_size if handle.uses_sharded_strategy else 1
        originals = handle.flat_param._params
        spread = _Spread(handle.process_group, shards, "FSDP", originals is None)
        for parameter in originals or [handle.flat_param]:
            key = id(parameter)
            forget = lambda _, key=key: _fsdp_spreads.pop(key, None)  # noqa: E731
            _fsdp_spreads[key] = (weakref.ref(parameter, forget), spread)
