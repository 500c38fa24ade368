"""
Measures and scales gradients unit by unit. A unit is a slice along dimension 0, or the whole of a
tensor with under two dimensions.
"""

import math
from functools import partial
from itertools import accumulate
from typing import List, Sequence, Set

import numpy as np
import torch
from torch import Tensor

from allennlp_clip.gradients import norms, views
from allennlp_clip.gradients.host import CHUNK, Segments
from allennlp_clip.gradients.transfer import Transfer

_FAINT = 1e-12  # Below this norm, float32 may have lost squares to underflow.
_LONG = 1 << 16  # A float32 sum over a longer row drifts on the CPU.


class Units:
    """Every unit's norm, as stored, and that of its weights. Both are 0 without a gradient."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self.counts = [0 if not p.numel() else len(p) if p.dim() > 1 else 1 for p in parameters]
        ends = list(accumulate(self.counts))
        self._slices = [slice(end - count, end) for end, count in zip(ends, self.counts)]
        self.gradients, self.weights = np.zeros(ends[-1]), np.zeros(ends[-1])
        self.fresh: Set[int] = set()

    def indices(self, positions: Sequence[int]) -> np.ndarray:
        return np.concatenate(
            [np.arange(self._slices[i].start, self._slices[i].stop) for i in positions]
        )

    def is_supported(self, i: int) -> bool:
        parameter = self._parameters[i]
        layout = torch.strided if parameter.grad is None else parameter.grad.layout
        return parameter.layout == torch.strided and layout in (torch.strided, torch.sparse_coo)

    def read(self, positions: Sequence[int], transfer: Transfer) -> None:
        for i in positions:
            parameter, own = self._parameters[i], self._slices[i]
            gradient = parameter.grad
            if gradient is None or not self.counts[i]:
                continue
            if gradient.is_sparse and gradient.dim() > 1:
                self._read_sparse(i)
                continue
            _read(views.stored_values(gradient), self.gradients[own], transfer)
            _read(views.stored_values(parameter.detach()), self.weights[own], transfer)

    def multiply(self, positions: Sequence[int], factors: np.ndarray) -> None:
        """`factors` has an entry for every unit of the model."""
        on_device = {}
        for i in positions:
            gradient, own = self._parameters[i].grad, self._slices[i]
            if gradient is None or not self.counts[i]:
                continue
            values = views.stored_values(gradient)
            if (factors[own] == 1).all() and not views.is_traced(values):
                continue
            values = torch.view_as_real(values) if values.is_complex() else values
            key = values.device, torch.promote_types(values.dtype, torch.float32)
            if key not in on_device:
                on_device[key] = torch.from_numpy(factors).to(key[1]).to(key[0])
            mine = on_device[key][own]
            if gradient.dim() < 2:
                values = values.unsqueeze(0)
            elif gradient.is_sparse:
                mine = mine[gradient._indices()[0]]
            _multiply_rows(values, mine.view(-1, *[1] * (values.dim() - 1)))

    def _read_sparse(self, i: int) -> None:
        """Reads only the weights of units that have entries. Several entries may share a unit."""
        parameter, own = self._parameters[i], self._slices[i]
        assert parameter.grad is not None
        self.gradients[own] = self.weights[own] = 0
        touched, entries = parameter.grad._indices()[0].unique_consecutive(return_counts=True)
        if len(touched):
            rows = own.start + touched.cpu().numpy()
            by_entry = _careful_norms(parameter.grad._values())
            self.gradients[rows] = Segments(entries.tolist()).norms(by_entry, 2)
            self.weights[rows] = _careful_norms(parameter.detach()[touched])


def _read(values: Tensor, into: np.ndarray, transfer: Transfer) -> None:
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if not values.numel():
        into[:] = 0
        return
    rows = values.reshape(len(into), -1)
    if views.is_host(rows) and rows.shape[1] > _LONG:
        into[:] = _careful_norms(rows)
        return
    dtype = torch.promote_types(rows.dtype, torch.float32)
    found = [torch.linalg.vector_norm(each, 2, 1, dtype=dtype) for each in _pieces(rows)]
    transfer.add(torch.cat(found) if len(found) > 1 else found[0], partial(_receive, rows, into))


def _receive(rows: Tensor, into: np.ndarray, found: np.ndarray) -> None:
    into[:] = found
    largest = found.max()
    is_faint = largest < _FAINT and (largest > 0 or views.is_host(rows))
    if (largest == math.inf or is_faint) and 0 < norms.peak(rows.reshape(-1)) < math.inf:
        into[:] = _careful_norms(rows)


def _careful_norms(values: Tensor) -> np.ndarray:
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    rows = values.reshape(len(values), -1)
    found = []
    for piece in rows.split(max(1, CHUNK // rows.shape[1])):
        flat = piece.cpu().double().numpy().reshape(-1)
        found.append(Segments([rows.shape[1]] * len(piece)).norms(flat, 2))
    return np.concatenate(found)


def _pieces(rows: Tensor) -> List[Tensor]:
    """The CPU copies half-precision numbers to widen them, so it gets a few rows at a time."""
    if rows.element_size() >= 4 or not views.is_host(rows):
        return [rows]
    return list(rows.split(max(1, CHUNK * len(rows) // max(1, rows.numel()))))


def _multiply_rows(values: Tensor, factors: Tensor) -> None:
    if values.element_size() >= 4 or not views.is_host(values):
        values.mul_(factors)
        return
    pieces = _pieces(values)
    for piece, own in zip(pieces, factors.split(len(pieces[0]))):
        piece.copy_(piece.float().mul_(own))
