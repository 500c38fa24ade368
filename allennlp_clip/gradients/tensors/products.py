"""The inner product of a parameter's gradient with its weights."""

import torch
from torch import Tensor

from allennlp_clip.gradients.tensors.dtensors import local_part


def with_own_gradient(parameter: Tensor) -> Tensor:
    """Returns the inner product of this rank's part of a parameter with its gradient."""
    assert parameter.grad is not None
    gradient, weights = local_part(parameter.grad), local_part(parameter.detach())
    if gradient.is_sparse and weights.layout == torch.strided:
        gradient = gradient.coalesce()
        gradient, weights = gradient.values(), weights[tuple(gradient.indices())]
    elif gradient.layout != torch.strided:
        gradient, weights = gradient.to_dense(), weights.to_dense()
    wide = torch.promote_types(gradient.dtype, torch.float32)
    both = (tensor.to(gradient.device, wide).reshape(-1) for tensor in (weights, gradient))
    return torch.vdot(*both).real
