"""Mends what a skipped batch has already done in its forward pass."""

from typing import Any, List

import torch
from torch.nn.parameter import is_lazy


def reset_spoilt_statistics(model: Any) -> List[str]:
    """
    A running mean that has met a NaN stays NaN. Training would not show it, and the model would
    be useless in evaluation. So such layers start their statistics again. Returns their names.
    """
    modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    spoilt = {name: module for name, module in modules if _is_spoilt(module)}
    for module in spoilt.values():
        module.reset_running_stats()
    return list(spoilt)


def _is_spoilt(module: Any) -> bool:
    return hasattr(module, "reset_running_stats") and not all(
        is_lazy(buffer) or buffer.isfinite().all() for buffer in module.buffers(recurse=False)
    )
