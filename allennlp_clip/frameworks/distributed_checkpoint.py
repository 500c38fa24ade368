"""Makes room for our state in `torch.distributed.checkpoint`, which has no hooks for it."""

import inspect
import sys
from typing import Any, Callable, Dict

from allennlp_clip.frameworks.shared import STATE_KEY
from allennlp_clip.gradients.tensors.compat import outside_compile
from allennlp_clip.patching import Patch
from allennlp_clip.rules.running.resuming import warn_of_empty_history

_PLANNER, _PLAN = "torch.distributed.checkpoint.default_planner", "create_default_local_load_plan"


def prepare(optimizer: Any) -> None:
    """
    Makes our key loadable, whether or not a checkpoint has it.

    Call it whenever the optimizer's state is asked for, which comes before any load.
    """
    planner = sys.modules.get(_PLANNER)
    if planner is None:
        return
    # A flattened state is put together again from the keys that the live groups have.
    optimizer.param_groups[0].setdefault(STATE_KEY, "")
    if not isinstance(getattr(planner, _PLAN), Patch):
        Patch(planner, _PLAN, _plan_without_our_key)


def is_making_room(optimizer: Any) -> bool:
    """
    Returns whether this is the step at a rate of 0 that it takes to create the optimizer's state.

    Only the call stack can tell. A warm-up's first step has that rate too, and a shard's gradient
    may be 0 on one rank alone, so any other test could make the ranks disagree.
    """
    return _PLANNER in sys.modules and _is_called_by("_init_optim_state")


@outside_compile
def _is_called_by(function: str) -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame is not None


def _plan_without_our_key(
    plan: Callable, state_dict: Dict[str, Any], metadata: Any, *args: Any, **kwargs: Any
) -> Any:
    """
    Plans a load, leaving out our key if the checkpoint lacks it.

    A checkpoint from before `attach` lacks the key, which would stop the whole load.
    """
    ours = (key for key in state_dict if key.endswith(f".{STATE_KEY}") and "param_groups" in key)
    missing = {key for key in ours if key not in metadata.state_dict_metadata}
    if missing:
        warn_of_empty_history()
    return plan(
        {k: v for k, v in state_dict.items() if k not in missing}, metadata, *args, **kwargs
    )
