"""Mixed precision under AllenNLP: in bfloat16, on the CPU, and with gradient accumulation."""

from contextlib import ExitStack, contextmanager
from typing import Any, Dict, Iterator, Optional

import torch

from allennlp.common.checks import ConfigurationError
from allennlp.common.util import int_to_device
from allennlp.training.callbacks import TrainerCallback
from allennlp.training.callbacks.backward import MixedPrecisionBackwardCallback
from allennlp_clip.gradients.tensors.compat import TORCH


class Precision:
    """Reads the trainer's settings, and takes out of them whatever it does itself."""

    def __init__(self, settings: Dict[str, Any], amp_dtype: Optional[str]) -> None:
        self._device = _device_type(settings["cuda_device"])
        self._dtype = torch.bfloat16 if amp_dtype == "bfloat16" else torch.float16
        is_stock = self._device != "cpu" and self._dtype == torch.float16
        self._is_on = settings["use_amp"] and not is_stock
        self._scales = self._is_on and self._dtype == torch.float16 and settings["grad_scaling"]
        if not self._is_on:
            return
        if self._device == "cpu" and TORCH < (2, 3):
            raise ConfigurationError(
                f"trainer.use_amp is true on the CPU, which needs torch 2.3 or later, and this is "
                f"torch {torch.__version__}. Train on a GPU, set use_amp to false, or install on "
                "Python 3.11 or later, which brings a newer torch."
            )
        settings["use_amp"] = False

    def new_scaler(self) -> Any:
        """Returns a `GradScaler` for float16 on the CPU, and otherwise `None`."""
        return torch.amp.GradScaler("cpu") if self._scales else None

    @contextmanager
    def autocast(self, model: torch.nn.Module) -> Iterator[None]:
        """Turns autocast on for a forward pass, where AllenNLP itself would not."""
        with ExitStack() as stack:
            if self._is_on:
                stack.enter_context(torch.autocast(self._device, dtype=self._dtype))
            if self._is_on and self._device == "cpu" and _has_lstm(model):
                # oneDNN is handed unpacked LSTMs even where it has no half-precision kernel.
                stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
                torch._C._set_mkldnn_enabled(False)
            yield


class ScaledBackward(TrainerCallback):
    """
    Makes accumulated gradients a mean, and not a sum, under a scaler.

    Under a scaler, AllenNLP backpropagates each batch's whole loss, so N batches give N times the
    gradient. This divides by N. Only a short group needs a correction afterwards.
    """

    _batches = 0
    _divisor = 1

    def on_backward(
        self, trainer: Any, batch_outputs: Dict[str, torch.Tensor], backward_called: bool, **_: Any
    ) -> bool:
        """Backpropagates the scaled loss, unless another callback has. Returns whether it did."""
        if trainer._scaler is None:
            return False
        if not backward_called:
            self._divisor = trainer._num_gradient_accumulation_steps
            trainer._scaler.scale(batch_outputs["loss"] / self._divisor).backward()
            self._batches += 1
            return True
        stock = MixedPrecisionBackwardCallback.on_backward
        if any(type(callback).on_backward is stock for callback in trainer._callbacks):
            self._divisor = 1
            self._batches += 1
        return False  # Any other backward pass is the user's own, and keeps its own scale.

    def take_correction(self) -> float:
        """
        Returns the factor that makes the gradients the mean over the group that has just ended.
        """
        batches, self._batches = self._batches, 0
        return self._divisor / batches if batches else 1.0


def _device_type(cuda_device: Any) -> str:
    if cuda_device is None:
        return "cuda" if torch.cuda.device_count() else "cpu"
    return int_to_device(cuda_device).type


def _has_lstm(model: torch.nn.Module) -> bool:
    return any(isinstance(module, torch.nn.LSTM) for module in model.modules())
