"""Names a model's modules, and finds the tensors that pass between them."""

from typing import Any, Dict, Iterator, Mapping, Optional

import torch
from torch import Tensor, nn

from allennlp_clip.gradients.optim.parameters import WRAPPERS
from allennlp_clip.gradients.tensors.compat import local_part
from allennlp_clip.registry import ConfigurationError

_PARALLEL = nn.parallel.DistributedDataParallel, nn.DataParallel


def named(model: nn.Module) -> Dict[str, nn.Module]:
    """Returns a model's modules under the names that they have without wrappers such as DDP."""
    found: Dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        found[WRAPPERS.sub("", f"{name}.")[:-1]] = module  # What is wrapped replaces its wrapper.
    return named(found[""].module) if isinstance(found[""], _PARALLEL) else found


def require_model(model: Optional[nn.Module], key: str) -> nn.Module:
    """Returns the model, or refuses the block's `key` if the pipeline was not given one."""
    if model is None:
        raise ConfigurationError(f"{key} needs the model, and not only its parameters.")
    return model


def is_within(name: str, outer: str) -> bool:
    """Returns whether the module `name` is the module `outer`, or lies inside it."""
    return not outer or name == outer or name.startswith(f"{outer}.")


def is_training(module: nn.Module) -> bool:
    """
    Returns whether a forward pass is for training. One that is checkpointed has no gradients, and
    some models train in `eval` mode, so either sign is enough.
    """
    return module.training or torch.is_grad_enabled()


def is_compiled(model: nn.Module) -> bool:
    """Returns whether any part is under `torch.compile`, which a new hook would make run again."""
    return any(
        "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl")
        for module in model.modules()
    )


def floats_in(value: Any) -> Iterator[Tensor]:
    """Yields the tensors of floats in a module's input or output, except for single numbers."""
    if isinstance(value, Tensor):
        is_plain = value.layout == torch.strided and not getattr(value, "is_nested", False)
        if is_plain and value.is_floating_point() and value.dim() and local_part(value).numel():
            yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from floats_in(item)
