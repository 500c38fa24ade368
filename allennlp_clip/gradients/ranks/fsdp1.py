"""
Finds the handle that torch's first FSDP keeps for each flattened parameter.

Only the handle knows the process group and the strategy, and nothing on a parameter points to it.
A guess would count replicas twice, so the handles are looked for among all live objects, once.
"""

import gc
import sys
import weakref
from typing import Any, Dict, NamedTuple, Optional

import torch.distributed as dist
from torch import Tensor


class ShardInfo(NamedTuple):
    """How FSDP shards one parameter."""

    group: Any
    pieces: int
    mixes_parameters: bool
    over_tensor_parallelism: bool


_info_by_id: Dict[int, ShardInfo] = {}


def shard_info(parameter: Tensor) -> Optional[ShardInfo]:
    """Returns how FSDP shards a parameter, or `None` if no handle has it."""
    if id(parameter) not in _info_by_id:
        _read_every_handle()
    return _info_by_id.get(id(parameter))


def _read_every_handle() -> None:
    module = sys.modules.get("torch.distributed.fsdp._flat_param")
    handle_class = getattr(module, "FlatParamHandle", None)
    for candidate in gc.get_objects():
        if type(candidate) is handle_class and hasattr(candidate, "flat_param"):
            _read(candidate)


def _read(handle: Any) -> None:
    """Notes how one handle shards each of its parameters."""
    flat = handle.flat_param
    originals = flat._params  # None unless FSDP was built with use_orig_params.
    # A hybrid strategy has replicas of each shard, and the handle does not say on which ranks.
    is_hybrid = "HYBRID" in handle._sharding_strategy.name
    found = ShardInfo(
        group=dist.group.WORLD if is_hybrid else handle.process_group,
        pieces=handle.world_size if handle.uses_sharded_strategy else 1,
        mixes_parameters=originals is None,
        over_tensor_parallelism=any(extension is not None for extension in flat._param_extensions),
    )
    for parameter in originals or [flat]:
        if id(parameter) not in _info_by_id:
            weakref.finalize(parameter, _info_by_id.pop, id(parameter), None)
        _info_by_id[id(parameter)] = found
