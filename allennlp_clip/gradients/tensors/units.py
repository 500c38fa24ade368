"""
Measures and scales gradients unit by unit. A unit is a slice along dimension 0, or the whole of a
tensor with under two dimensions.
"""

import math
from functools import partial
from itertools import accumulate
from typing import List, Sequence, Set, Tuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from allennlp_clip.gradients.tensors import norms, views
from allennlp_clip.gradients.tensors.host import CHUNK, Segments
from allennlp_clip.gradients.tensors.transfer import Transfer, send

_UNDERFLOW_NORM = 1e-12  # Below this norm, float32 may have lost squares to underflow.
_LONG = 1 << 16  # A float32 sum over a longer row drifts on the CPU.


def unit_count(parameter: Tensor) -> int:
    """Returns the number of a parameter's units."""
    return len(parameter) if parameter.dim() > 1 else min(parameter.numel(), 1)


class Units:
    """
    The norm of every unit's gradient, as stored, and of its weights. Both are 0 without a gradient.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self.counts = list(map(unit_count, parameters))
        ends = list(accumulate(self.counts))
        self._slices = [slice(end - count, end) for end, count in zip(ends, self.counts)]
        self.gradients = np.zeros(ends[-1])
        self.weights = np.zeros(ends[-1])
        self.fresh: Set[int] = set()
        self.agreed: Set[int] = set()
        """The fresh positions whose norms the ranks have compared."""
        self._to_remeasure: List[Tuple[Tensor, np.ndarray]] = []

    def indices(self, positions: Sequence[int]) -> np.ndarray:
        """Returns where these parameters' units stand in `gradients` and `weights`."""
        return np.concatenate(
            [np.arange(self._slices[i].start, self._slices[i].stop) for i in positions]
        )

    def is_supported(self, i: int) -> bool:
        """Returns whether a parameter is dense, with a dense or a COO gradient."""
        parameter = self._parameters[i]
        layout = torch.strided if parameter.grad is None else parameter.grad.layout
        return parameter.layout == torch.strided and layout in (torch.strided, torch.sparse_coo)

    def read(self, positions: Sequence[int], transfer: Transfer) -> None:
        """Queues the norms. They are there once `transfer` has run and `settle` has been called."""
        for i in positions:
            parameter, own = self._parameters[i], self._slices[i]
            gradient = parameter.grad
            if gradient is None or not self.counts[i]:
                continue
            if gradient.is_sparse and gradient.dim() > 1:
                self._read_sparse(i)
                continue
            weights = (
                parameter
                if type(parameter) is torch.nn.Parameter
                else views.stored_values(parameter)
            )
            self._read(views.stored_values(gradient), self.gradients[own], transfer)
            self._read(weights, self.weights[own], transfer)

    def settle(self) -> None:
        """Measures again where squares overflowed or underflowed. A skip has no need to."""
        for values, into in self._to_remeasure:
            if 0 < norms.peak(_real(values).reshape(-1)) < math.inf:
                into[:] = _careful_norms(values.reshape(len(into), -1))
        self._to_remeasure = []

    def multiply(self, positions: Sequence[int], factors: np.ndarray) -> None:
        """
        Scales the units of these parameters. `factors` has an entry for every unit of the model.
        """
        on_device = {}
        for i in positions:
            gradient = self._parameters[i].grad
            if gradient is None or not self.counts[i]:
                continue
            values = _real(views.stored_values(gradient))
            if (factors[self._slices[i]] == 1).all() and not views.is_traced(values):
                continue
            key = values.device, _widened(values)
            if key not in on_device:
                column = send(torch.from_numpy(factors).to(key[1]), key[0]).unsqueeze(1)
                on_device[key] = column.split(self.counts)
            own = on_device[key][i]
            if gradient.is_sparse and gradient.dim() > 1:
                own = own[gradient._indices()[0]]
            if values.dim() != 2:
                own = own.view([len(own), *[1] * values.dim()][: values.dim()])
            _multiply_rows(values, own)

    def _read(self, values: Tensor, into: np.ndarray, transfer: Transfer) -> None:
        """Queues the norm of each unit of one tensor, to be written `into` an array."""
        rows = _real(values)
        is_host = views.is_host(values)
        if not rows.numel():
            into[:] = 0
        elif is_host and rows.numel() > _LONG * len(into):
            into[:] = _careful_norms(values.reshape(len(into), -1))
        else:
            if rows.shape[:-1] != into.shape and not (rows.dim() == 1 == len(into)):
                rows = rows.reshape(len(into), -1)
            pieces = _pieces(rows) if is_host and rows.dim() == 2 else [rows]
            found = [
                vector_norm(piece, 2, -1, piece.dim() == 1, dtype=_widened(piece))
                for piece in pieces
            ]
            receive = partial(self._receive, values, into, is_host)
            transfer.add(torch.cat(found) if len(found) > 1 else found[0], receive)

    def _receive(self, values: Tensor, into: np.ndarray, is_host: bool, found: np.ndarray) -> None:
        into[:] = found
        largest = found.max()
        # On a device, checking each 0 would cost a read.
        if largest == math.inf or (largest < _UNDERFLOW_NORM and (largest > 0 or is_host)):
            self._to_remeasure.append((values, into))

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


def _careful_norms(values: Tensor) -> np.ndarray:
    rows = _real(values).reshape(len(values), -1)
    found = []
    for piece in rows.split(max(1, CHUNK // rows.shape[1])):
        flat = piece.detach().cpu().double().numpy().reshape(-1)
        found.append(Segments([rows.shape[1]] * len(piece)).norms(flat, 2))
    return np.concatenate(found)


def _real(values: Tensor) -> Tensor:
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def _widened(values: Tensor) -> torch.dtype:
    return torch.float64 if values.dtype == torch.float64 else torch.float32


def _pieces(rows: Tensor) -> Sequence[Tensor]:
    """Splits half-precision rows into a few at a time, since the CPU copies them to widen them."""
    if rows.element_size() >= 4:
        return [rows]
    return rows.split(max(1, CHUNK * len(rows) // max(1, rows.numel())))


def _multiply_rows(values: Tensor, factors: Tensor) -> None:
    if values.element_size() >= 4 or not views.is_host(values):
        values.mul_(factors)
    elif factors.numel() == 1:
        values.copy_(values.float().mul_(factors))
    else:
        pieces = _pieces(values)
        for piece, own in zip(pieces, factors.split(len(pieces[0]))):
            piece.copy_(piece.float().mul_(own))
