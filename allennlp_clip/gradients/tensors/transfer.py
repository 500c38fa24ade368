"""Brings many small results from a device to the host in one read."""

from typing import Any, Callable, List

import numpy as np
import torch
from torch import Tensor

from allennlp_clip.gradients.tensors import views


class Transfer:
    def __init__(self) -> None:
        self._tensors: List[Tensor] = []
        self._receivers: List[Callable[[np.ndarray], Any]] = []

    def add(self, tensor: Tensor, receive: Callable[[np.ndarray], Any]) -> None:
        """`receive` gets the 1-D `tensor` as an array, by the time that `run` returns."""
        if views.is_host(tensor):
            receive(tensor.numpy())
        elif type(tensor) is not Tensor:  # A subclass gives up its numbers only one by one.
            receive(np.array([float(number) for number in tensor]))
        else:
            self._tensors.append(tensor)
            self._receivers.append(receive)

    def add_number(self, number: Any, receive: Callable[[float], Any]) -> None:
        """As `add`, for a Python number or a tensor of one element."""
        if not isinstance(number, Tensor) or views.is_host(number):
            receive(float(number))
        else:
            wide = torch.promote_types(number.dtype, torch.float32)
            self.add(number.reshape(1).to(wide), lambda array: receive(float(array[0])))

    def run(self) -> None:
        if not self._tensors:
            return
        widest = max(self._tensors, key=Tensor.element_size)
        joined = torch.cat([tensor.to(widest.device, widest.dtype) for tensor in self._tensors])
        ends = np.cumsum([len(tensor) for tensor in self._tensors])
        for receive, array in zip(self._receivers, np.split(joined.cpu().numpy(), ends[:-1])):
            receive(array)
