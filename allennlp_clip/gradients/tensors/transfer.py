"""Brings many small results from a device to the host in one read, and sends values back."""

from functools import partial
from typing import Any, Callable, List, Sequence

import numpy as np
import torch
from torch import Tensor

from allennlp_clip.gradients.tensors import views


class Transfer:
    """Collects small tensors, and reads them all from the device at once."""

    def __init__(self) -> None:
        self._tensors: List[Tensor] = []
        self._receivers: List[Callable[[np.ndarray], Any]] = []

    def add(self, tensor: Tensor, receive: Callable[[np.ndarray], Any]) -> None:
        """Queues a 1-D tensor. `receive` gets it as an array by the time that `run` returns."""
        if views.is_host(tensor):
            receive(tensor.numpy())
        elif type(tensor) is not Tensor:  # A subclass gives up its numbers only one by one.
            receive(np.array([float(number) for number in tensor]))
        else:
            self._tensors.append(tensor)
            self._receivers.append(receive)

    def add_number(self, number: Any, receive: Callable[[float], Any]) -> None:
        """Queues a Python number or a tensor of one element, as `add` does."""
        if not isinstance(number, Tensor) or views.is_host(number):
            receive(float(number))
        else:
            wide = torch.promote_types(number.dtype, torch.float32)
            self.add(number.reshape(1).to(wide), lambda array: receive(float(array[0])))

    def fetch(self, tensor: Tensor) -> np.ndarray:
        """Returns an array that holds the 1-D `tensor`, by the time that `run` returns."""
        array = np.empty(len(tensor))
        self.add(tensor, partial(np.copyto, array))
        return array

    def fetch_numbers(self, numbers: Sequence[Any]) -> List[float]:
        """Returns a list that holds the `numbers`, in any order, by the time that `run` returns."""
        found: List[float] = []
        for number in numbers:
            self.add_number(number, found.append)
        return found

    def take_over(self, other: "Transfer") -> None:
        """Moves all that another transfer has queued into this one."""
        self._tensors += other._tensors
        self._receivers += other._receivers
        other._tensors, other._receivers = [], []

    def run(self) -> None:
        """Reads everything that has been queued, in one copy."""
        tensors, receivers = self._tensors, self._receivers
        self._tensors, self._receivers = [], []
        if not tensors:
            return
        widest = max(tensors, key=Tensor.element_size)
        joined = torch.cat([tensor.to(widest.device, widest.dtype) for tensor in tensors])
        ends = np.cumsum([len(tensor) for tensor in tensors])
        for receive, array in zip(receivers, np.split(joined.cpu().numpy(), ends[:-1])):
            receive(array)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor to a device. On CUDA the copy is queued, so the host does not wait."""
    return tensor.to(device, non_blocking=device.type == "cuda")
