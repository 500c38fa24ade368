"""Finds every tensor that a run's training changes. Each rank finds its own."""

from typing import Any, Dict, List, NamedTuple, Optional

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from allennlp_clip.gradients.optim.optimizers import Optimizers, owned
from allennlp_clip.gradients.tensors.views import has_address, stored_values

Named = Dict[Any, Tensor]
"""Tensors, under keys that last from step to step."""


class Trained(NamedTuple):
    """What one pipeline trains."""

    module: Optional[torch.nn.Module]
    optimizers: Optimizers
    scaler: Any
    engine: Any = None
    """Where the weights are not only in the module: it has `weights()` and `weights_written()`."""

    def weights(self) -> Named:
        """All that an optimizer's step writes."""
        parameters = self.module.parameters() if self.module is not None else ()
        found = self.engine.weights() if self.engine else [p for p in parameters if p.requires_grad]
        layers = [each for each in self.optimizers.everything if hasattr(each, "param_groups")]
        return distinct({id(tensor): tensor for tensor in (*found, *owned(layers))})

    def weights_written(self) -> None:
        if self.engine is not None:
            self.engine.weights_written()

    def buffers(self) -> Named:
        named = self.module.named_buffers() if self.module is not None else ()
        return distinct({(id(self.module), name): buffer for name, buffer in named})

    def stepping(self) -> List[Any]:
        """Each optimizer that has a state, wrapped ones too."""
        found = self.optimizers.everything
        return [each for each in found if isinstance(getattr(each, "state", None), dict)]


def distinct(tensors: Named) -> Named:
    """Without those that are empty, or lie inside another, as in an engine's flat buffers."""
    real = {k: t for k, t in tensors.items() if not is_lazy(t) and t.layout == torch.strided}
    local = [stored_values(each.detach()) for each in real.values()]
    spans = sorted(
        (str(each.device), each.data_ptr(), -each.numel() * each.element_size(), i)
        for i, each in enumerate(local)
        if has_address(each) and each.is_contiguous()
    )
    inside, reach = set(), ("", 0)
    for device, start, minus_length, i in spans:
        if (device, start - minus_length) <= reach:
            inside.add(i)
        reach = max(reach, (device, start - minus_length))
    pairs = enumerate(zip(real, local))
    return {key: each for i, (key, each) in pairs if i not in inside and each.numel()}
