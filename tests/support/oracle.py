"""A small regression problem, and its training worked out in float64 with NumPy alone."""

import numpy as np
import torch
from pytest import approx

from tests.support.tensors import close

LR = 0.1
AUTOCLIP = {"type": "autoclip", "percentile": 30}
BLOCKS = {
    "norm": {"type": "norm", "max_norm": 0.5},
    "value": {"type": "value", "clip_value": 0.125},
    "autoclip": AUTOCLIP,
    "layers": {**AUTOCLIP, "scope": "layer"},
    "skip": {"type": "chain", "clippers": [{"type": "skip_spikes", "warmup_steps": 2}, AUTOCLIP]},
}


class Net(torch.nn.Module):
    """Its sizes are odd, so shards are padded or empty."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(3, 5), torch.nn.Linear(5, 1)
        with torch.no_grad():
            for parameter, values in zip(self.parameters(), initial_weights()):
                parameter.copy_(torch.tensor(values))

    def forward(self, x, weight, labels=None):
        """The loss of some rows. `weight` multiplies each row's."""
        x = x.to(self.first.weight.dtype)
        error = self.second(self.first(x).tanh())[:, 0].float() - x[:, 0].float()
        return (weight * error.square()).mean()


def initial_weights():
    chance = np.random.RandomState(0)
    return [np.round(chance.randn(*shape) * 32) / 64 for shape in [(5, 3), (5,), (1, 5), (1,)]]


def rows(steps=6, size=4, spike=4, nan=None):
    """For each step, the inputs and the rows' weights. Only the last row spikes or is NaN."""
    chance = np.random.RandomState(1)
    x, weight = np.round(chance.randn(steps, size, 3) * 16) / 16, np.ones((steps, size))
    if spike:
        weight[spike - 1, -1] = 400
    if nan:
        weight[nan - 1, -1] = np.nan
    return torch.tensor(x).float(), torch.tensor(weight).float()


def gradients(weights, x, weight):
    w1, b1, w2, b2 = weights
    hidden = np.tanh(x @ w1.T + b1)
    error = hidden @ w2[0] + b2 - x[:, 0]
    outer = 2 * weight * error / len(x)
    inner = np.outer(outer, w2[0]) * (1 - hidden**2)
    found = [inner.T @ x, inner.sum(0), (outer @ hidden)[None], outer.sum(keepdims=True)]
    return float(np.mean(weight * error**2)), found


def norm(arrays):
    return float(np.sqrt(sum((each**2).sum() for each in arrays)))


def train(rule, data):
    """The final weights, and each step's line of the log, under plain SGD."""
    weights, lines, histories, seen = initial_weights(), [], {}, []
    for x, weight in zip(*(each.double().numpy() for each in data)):
        loss, found = gradients(weights, x, weight)
        before = norm(found)
        is_spike = rule == "skip" and len(seen) >= 2 and before > 10 * np.median(seen)
        if np.isfinite(before):
            seen.append(before)
        if is_spike or not np.isfinite(before):
            figures = {"norm": before, "loss": loss} if is_spike else {"norm": None, "loss": None}
            lines.append({**figures, "skipped": True, "norm_after": None})
            continue
        if rule == "value":
            found = [each.clip(-0.125, 0.125) for each in found]
        for part in {"value": [], "layers": [(0, 1), (2, 3)]}.get(rule, [(0, 1, 2, 3)]):
            own = norm([found[i] for i in part])
            histories.setdefault(part, []).append(own)
            limit = 0.5 if rule == "norm" else np.percentile(histories[part], 30)
            for i in part:
                found[i] = found[i] * min(1, limit / own)
        lines.append({"norm": before, "loss": loss, "skipped": False, "norm_after": norm(found)})
        weights = [w - LR * g for w, g in zip(weights, found)]
    return weights, lines


def assert_matches(rule, data, parameters, logged, tolerance=2e-5):
    weights, lines = train(rule, data)
    for got, want in zip(parameters, weights):
        np.testing.assert_allclose(got.detach().double().numpy(), want, atol=tolerance)
    if logged is not None:
        assert [line["step"] for line in logged] == list(range(1, len(lines) + 1))
        for got, want in zip(logged, lines):
            assert {key: got[key] for key in want} == close(want, 5 * tolerance), got["step"]
            assert got["learning_rate"] == approx(LR)
