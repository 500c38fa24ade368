"""A model that goes on training after a validation has put it in `eval` mode."""

from typing import Optional

from torch import nn

from allennlp_clip.callbacks.checks.base import Check, Mistake, Probe, listed
from allennlp_clip.callbacks.inside import modules

_STEPS_TO_PROVE = 3


class LeftInEvalMode(Check):
    """Proves that a model that had dropout or batch norm on now trains with all of it off."""

    code, needs_optimizer = "left_in_eval_mode", False

    def __init__(self) -> None:
        self._last_in_train_mode: Optional[int] = None
        self._steps_in_eval_mode = 0

    def find(self, probe: Probe) -> Optional[Mistake]:
        model = probe.pipeline.module
        if model is None:
            return None
        if any(module.training for module in model.modules()):
            self._last_in_train_mode, self._steps_in_eval_mode = probe.record.step, 0
            return None
        if self._last_in_train_mode is None:  # It has always trained so, as some models do.
            return None
        self._steps_in_eval_mode += 1
        if self._steps_in_eval_mode < _STEPS_TO_PROVE:
            probe.is_followed_up = True
            return None
        names = [name for name, module in modules.named(model).items() if _needs_mode(module)]
        last, self._last_in_train_mode = self._last_in_train_mode, None
        if not names:
            return None
        return Mistake(
            f"The model trained in train mode at step {last}, but now trains in eval mode, which "
            f"turns off the dropout or the batch statistics of {listed(names)}.",
            "Call model.train() after each validation.",
        )


def _needs_mode(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p > 0
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and module.track_running_stats
