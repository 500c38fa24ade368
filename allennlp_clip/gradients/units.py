"""Clips each slice of a gradient along dimension 0 to a limit taken from the same weights."""

from typing import Callable, List

import torch
from torch import Tensor

from allennlp_clip.gradients import norms

Limit = Callable[[Tensor], Tensor]


def clip_units(name: str, parameter: Tensor, limit: Limit) -> List[Tensor]:
    """Returns flags, left on the device, of which one is true if any unit was reduced."""
    gradient, weights = parameter.grad, parameter.detach()
    assert gradient is not None
    if weights.layout != torch.strided or gradient.layout not in (torch.strided, torch.sparse_coo):
        raise ValueError(
            f"'agc' needs dense weights with dense or COO gradients, but '{name}' has layout "
            f"{weights.layout}. Give that parameter another rule, with 'groups'."
        )
    if gradient.is_sparse:
        return [_clip_sparse(gradient, weights, limit)]
    if gradient.dim() < 2:
        gradient, weights = gradient.unsqueeze(0), weights.unsqueeze(0)
    rows = max(1, norms.CHUNK // gradient[0].numel())
    return [
        _shrink(units, _unit_norms(units), limit(_unit_norms(unit_weights)))
        for units, unit_weights in zip(gradient.split(rows), weights.split(rows))
    ]


def _clip_sparse(gradient: Tensor, weights: Tensor, limit: Limit) -> Tensor:
    values = gradient._values()
    if gradient.dim() < 2:
        values = values.unsqueeze(0)
        return _shrink(values, _unit_norms(values), limit(_unit_norms(weights.unsqueeze(0))))
    # Several stored entries can belong to one unit.
    touched, unit_of = gradient._indices()[0].unique(return_inverse=True)
    entries = _unit_norms(values)
    largest = entries.max().clamp(min=torch.finfo(torch.float64).tiny)
    squares = entries.new_zeros(len(touched)).index_add_(0, unit_of, (entries / largest) ** 2)
    limits = limit(_unit_norms(weights[touched]))
    return _shrink(values, (squares.sqrt() * largest)[unit_of], limits[unit_of])


def _unit_norms(units: Tensor) -> Tensor:
    if units.is_complex():
        units = torch.view_as_real(units.resolve_conj())
    rows = units.reshape(len(units), -1)
    if rows.dtype != torch.float64:
        return torch.linalg.vector_norm(rows.double(), dim=1)
    largest = rows.abs().amax(dim=1, keepdim=True).clamp(min=torch.finfo(torch.float64).tiny)
    return torch.linalg.vector_norm(rows / largest, dim=1) * largest[:, 0]


def _shrink(units: Tensor, unit_norms: Tensor, limits: Tensor) -> Tensor:
    over = unit_norms > limits
    any_over = over.any()
    if not norms.is_host(units) or any_over:  # On a GPU, asking would cost more than writing.
        if units.is_complex():
            units = torch.view_as_real(units)
        factors = torch.where(over, limits / unit_norms, torch.ones_like(limits))
        units.copy_(units.double() * factors.view(-1, *[1] * (units.dim() - 1)))
    return any_over
