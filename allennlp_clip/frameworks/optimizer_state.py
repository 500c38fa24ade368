"""Keeps a pipeline's state in its optimizer's `state_dict()`, for loops that save only that."""

import logging
import math
import weakref
from typing import Any, Callable, Dict, Optional

import torch
from torch.nn.parameter import is_lazy

from allennlp_clip.frameworks import distributed_checkpoint
from allennlp_clip.frameworks.shared import STATE_KEY, state_as_text, state_from_text
from allennlp_clip.gradients.optim import optimizers
from allennlp_clip.gradients.optim.rates import RateSetting
from allennlp_clip.gradients.optim.skipping import STEP_HOOK
from allennlp_clip.gradients.ranks.sharding import is_distributed
from allennlp_clip.patching import without_patches
from allennlp_clip.pipeline import Pipeline
from allennlp_clip.rules.running.resuming import warn_of_old_state
from allennlp_clip.warn_once import WarnOnce

logger = logging.getLogger(__name__)

_closed: "weakref.WeakKeyDictionary[Any, _Closed]" = weakref.WeakKeyDictionary()


class StateInOptimizer:
    """Adds our state to `optimizer.state_dict()`, and resumes from it in `load_state_dict`."""

    def __init__(self, pipeline: Pipeline, optimizer: Any) -> None:
        self._pipeline, self._optimizer = pipeline, optimizer
        self._innermost = optimizers.layers(optimizer)[-1]
        self._saved_progress: Optional[float] = None
        pipeline.patches.on_removal(self._leave_behind)
        if hasattr(optimizer, "state_dict") and hasattr(optimizer, "load_state_dict"):
            pipeline.patches.add(optimizer, "state_dict", self._save)
            pipeline.patches.add(optimizer, "load_state_dict", self._load)
        if isinstance(self._innermost, torch.optim.Optimizer):
            pipeline.patches.add(self._innermost, "__getstate__", _warn_of_a_copy)

        loaded = optimizer.param_groups[0].pop(STATE_KEY, None)
        closed = _closed.pop(optimizer, None)
        if closed is not None and closed.handle is not None:
            closed.handle.remove()
        if loaded and not (closed and closed.text is loaded):  # It has been resumed already.
            self._resume(loaded)

    def check_age(self) -> None:
        """
        Warns if the optimizer has stepped without us since our state was saved.

        An optimizer carries our state along unchanged through a run that has no clipper.
        """
        saved, self._saved_progress = self._saved_progress, None
        now = None if saved is None else _progress(self._innermost)
        if saved is not None and now is not None and not math.isclose(saved, now, rel_tol=1e-9):
            warn_of_old_state(self._pipeline.clipper.completed_steps)

    def _text(self) -> str:
        return state_as_text(self._pipeline, optimizer_progress=_progress(self._innermost))

    def _resume(self, text: Optional[str]) -> None:
        state = state_from_text(text)
        self._pipeline.resume(state)
        has_history = state is not None and self._pipeline.clipper.completed_steps
        self._saved_progress = (state or {}).get("optimizer_progress") if has_history else None

    def _save(self, state_dict: Callable, *args: Any, **kwargs: Any) -> Dict[str, Any]:
        distributed_checkpoint.prepare(self._optimizer)
        saved = state_dict(*args, **kwargs)
        # Some wrappers save all their attributes, which would include our patches.
        saved = {key: value for key, value in without_patches(saved).items() if key != STEP_HOOK}
        if not saved.get("param_groups"):
            return {**saved, STATE_KEY: self._text()}
        first, *rest = saved["param_groups"]  # A distributed checkpoint drops any other key.
        return {**saved, "param_groups": [{**first, STATE_KEY: self._text()}, *rest]}

    def _load(self, load: Callable, state_dict: Dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        given = RateSetting.of(self._optimizer)
        outcome = load({k: v for k, v in state_dict.items() if k != STATE_KEY}, *args, **kwargs)
        self._optimizer.param_groups[0].pop(STATE_KEY, None)
        self._resume((state_dict.get("param_groups") or [state_dict])[0].get(STATE_KEY))
        self._pipeline.checks.note_load(given, RateSetting.of(self._optimizer))
        return outcome

    def _leave_behind(self) -> None:
        """Leaves our state in the optimizer, so that a checkpoint after `close` still has it."""
        text = self._optimizer.param_groups[0][STATE_KEY] = self._text()
        _closed[self._optimizer] = _Closed(self._innermost, text)


class _Closed:
    """Warns if an optimizer is stepped after `close`. It refers to nothing of the run."""

    def __init__(self, optimizer: Any, text: str) -> None:
        self.text = text
        self._warn_once = WarnOnce(logger)
        register = getattr(optimizer, "register_step_pre_hook", None)  # torch 2.0
        self.handle = register(self._warn) if register else None

    def _warn(self, optimizer: Any, *_: Any) -> None:
        hook = vars(optimizer).get(STEP_HOOK)
        if not (hook and hook.is_attached):
            self._warn_once(
                "closed", "This step is not clipped, because close() was called. Attach again."
            )


def _warn_of_a_copy(getstate: Callable) -> Any:
    logger.warning(
        "An optimizer with gradient clipping is being copied or pickled, and the copy will not be "
        "clipped. Call attach() on it. To save a run with its history, use optimizer.state_dict()."
    )
    return getstate()


def _progress(optimizer: Any) -> Optional[float]:
    """
    Returns a number that every step changes: the optimizer's count, or else a sum of some weights.
    """
    states = getattr(optimizer, "state", {}).values()
    counts = [state["step"] for state in states if isinstance(state, dict) and "step" in state]
    if counts:
        return max(map(float, counts))
    trained = [p for p in optimizers.owned([optimizer]) if p.requires_grad and not is_lazy(p)]
    if not trained or trained[-1].is_meta or is_distributed():  # Shards differ from rank to rank.
        return None
    total = float(trained[-1].detach().cpu().abs().double().sum())
    return total if math.isfinite(total) else None
