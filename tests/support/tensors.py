"""Small builders for parameters, clippers and scalers."""

from unittest import mock

import pytest
import torch

from allennlp_clip import GradientClipper
from allennlp_clip.gradients.tensors.compat import TORCH

needs_torch_2 = pytest.mark.skipif(TORCH < (2, 6), reason="needs the current stack")

WITH_TEXT = {"log_examples": True}
NORM = {"type": "norm", "max_norm": 1}
VALUE = {"type": "value", "clip_value": 1}
EVERY_TYPE = {
    "norm": NORM,
    "value": VALUE,
    "autoclip": {"type": "autoclip"},
    "zclip": {"type": "zclip"},
    "agc": {"type": "agc"},
    "adagc": {"type": "adagc", "warmup_steps": 1},
    "auto": {"type": "auto"},
    "skip_spikes": {"type": "skip_spikes"},
    "schedule": {"type": "schedule", "phases": [[1, NORM], [2, VALUE]]},
    "monitor": {"type": "monitor"},
    "chain": {"type": "chain", "clippers": [VALUE, {"type": "autoclip"}]},
    "groups": {"type": "groups", "groups": [[["."], NORM]]},
}


def build(block, **more):
    return GradientClipper.from_config({**block, **more})


def parameter(gradient, dtype=None):
    if not isinstance(gradient, torch.Tensor):
        gradient = torch.tensor(gradient, dtype=dtype or torch.float32)
    made = torch.nn.Parameter(torch.ones(gradient.shape).to(gradient.device, gradient.dtype))
    made.grad = gradient
    return made


def named(*parameters):
    return [(f"p{i}.weight", p) for i, p in enumerate(parameters)]


def feed(clipper, norms):
    return [clipper(named(parameter([norm], torch.float64))) for norm in norms]


def close(expected, rel):
    """`approx` for a list or dict that may hold `None`, booleans and text."""
    if isinstance(expected, dict):
        return dict(zip(expected, close(list(expected.values()), rel)))
    exact = bool, str, type(None)
    return [x if isinstance(x, exact) else pytest.approx(x, rel=rel) for x in expected]


def history(state, part="global"):
    """The norms in the `state_dict()` of an AutoClip."""
    clipper = build({"type": "autoclip"})
    clipper.load_state_dict(state)
    return list(clipper.state["parts"][part]["history"].values)


def wide(tensor):
    """A dense copy in float64 or complex128."""
    dtype = torch.complex128 if tensor.is_complex() else torch.float64
    tensor = tensor.detach().to(dtype)
    return tensor.to_dense() if tensor.layout != torch.strided else tensor.clone()


def real_scaler(**settings):
    """torch's GradScaler on the CPU. Before torch 2.3 its two CUDA kernels need standing in for."""
    if TORCH >= (2, 3):
        return torch.amp.GradScaler("cpu", **settings)
    with mock.patch("torch.cuda.amp.grad_scaler.amp_definitely_not_available", lambda: False):
        return _ScalerWithoutCuda(**settings)


class _ScalerWithoutCuda(torch.cuda.amp.GradScaler):
    def scale(self, outputs):
        if self._scale is None:
            self._lazy_init_scale_growth_tracker(outputs.device)
        return outputs * self._scale[0]

    def _unscale_grads_(self, optimizer, inv_scale, found_inf, allow_fp16):
        found = {}
        for group in optimizer.param_groups:
            for gradient in (p.grad for p in group["params"] if p.grad is not None):
                values = gradient._values() if gradient.is_sparse else gradient
                found_inf += float(not values.isfinite().all())
                values.mul_(inv_scale[0])
                found[gradient.device] = found_inf
        return found

    def update(self, new_scale=None):
        with mock.patch("torch._amp_update_scale_", self._update_scale):
            super().update(new_scale)

    @staticmethod
    def _update_scale(scale, tracker, found_inf, growth, backoff, interval):
        tracker.fill_(0 if found_inf else int(tracker) + 1)
        if found_inf:
            scale.mul_(backoff)
        elif tracker == interval:
            scale.mul_(growth)
            tracker.zero_()
