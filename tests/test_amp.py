"""The clipper and a real GradScaler, in a plain loop and in the trainer."""

import math
from unittest import mock

import pytest
import torch
from allennlp.common.checks import ConfigurationError
from allennlp.training import GradientDescentTrainer
from allennlp.training.callbacks.backward import MixedPrecisionBackwardCallback
from pytest import approx

from allennlp_clip.compat import TORCH
from tests.gradients.test_cases import AWKWARD
from tests.support.runs import column, config, needs_torch_2, snapshot, train
from tests.support.tensors import (
    EVERY_TYPE,
    NORM,
    VALUE,
    build,
    named,
    parameter,
    real_scaler,
    wide,
)
from tests.support.trainers import total, trainer


def started(scale=65536.0):
    scaler = real_scaler(init_scale=scale)
    scaler.scale(torch.tensor(1.0))
    return scaler


@pytest.mark.parametrize("already_unscaled", [False, True])
def test_the_limit_applies_to_unscaled_gradients(already_unscaled):
    p, scaler = parameter([0.5 * 65536, -3 * 65536]), started()
    optimizer = torch.optim.SGD([p], lr=1)
    if already_unscaled:
        scaler.unscale_(optimizer)
    assert build(VALUE)([p], optimizer=optimizer, scaler=scaler).norm == approx(3.0414, rel=1e-4)
    scaler.step(optimizer)
    scaler.update()
    assert p.tolist() == [0.5, 2]


@pytest.mark.filterwarnings("ignore:optimizer contains")
@pytest.mark.parametrize("kind", sorted(set(AWKWARD) - {"half", "mixed", "bfloat16"}))
def test_awkward_gradients_are_unscaled_once(kind):
    parameters = AWKWARD[kind]()
    expected = [wide(p.grad) / 4 for p in parameters]
    optimizer = torch.optim.SGD(parameters, lr=1)
    build({"type": "monitor"})(parameters, optimizer=optimizer, scaler=started(4.0))
    for p, gradient in zip(parameters, expected):
        assert torch.equal(wide(p.grad), gradient)


@pytest.mark.parametrize("policy", ["skip", "error"])
@pytest.mark.parametrize("block", EVERY_TYPE.values(), ids=EVERY_TYPE)
def test_an_overflow_skips_backs_off_and_is_not_recorded(block, policy):
    p, scaler, clipper = parameter([math.inf, 1]), started(), build(block, on_nonfinite=policy)
    optimizer, before = torch.optim.Adam([p]), clipper.state_dict()["rule"]
    assert clipper(named(p), optimizer=optimizer, scaler=scaler).skipped
    scaler.step(optimizer)
    scaler.update()
    assert (p.tolist(), scaler.get_scale(), len(optimizer.state)) == ([1, 1], 32768, 0)
    assert clipper.state_dict()["rule"] == before


def test_an_overflow_in_a_parameter_that_was_not_passed_is_a_skip():
    passed, other = parameter([1.0]), parameter([math.inf])
    optimizer = torch.optim.SGD([passed, other], lr=1)
    assert build(NORM)([passed], optimizer=optimizer, scaler=started()).skipped
    assert passed.grad is None and other.grad is None


def test_a_step_without_gradients_keeps_the_scaler_working():
    p, scaler = parameter([1.0]), started()
    p.grad, optimizer = None, torch.optim.SGD([p], lr=1)
    assert not build(NORM)([p], optimizer=optimizer, scaler=scaler).skipped
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 65536


def test_a_disabled_scaler():
    p, scaler = parameter([3.0, 4]), torch.cuda.amp.GradScaler(enabled=False)
    assert build(NORM)([p], optimizer=torch.optim.SGD([p], lr=1), scaler=scaler).norm == 5


def test_misuse_is_explained():
    p, scaler = parameter([1.0]), started()
    optimizer = torch.optim.SGD([p], lr=1)
    with pytest.raises(ValueError, match="optimizer="):
        build(NORM)([p], scaler=scaler)
    with pytest.raises(RuntimeError, match="has not scaled"):
        build(NORM)([p], optimizer=optimizer, scaler=real_scaler())
    scaler.step(optimizer)
    with pytest.raises(RuntimeError, match=r"after scaler\.step"):
        build(NORM)([p], optimizer=optimizer, scaler=scaler)


@pytest.mark.parametrize("grad_norm, expected", [(False, 1), (True, 1), (0.5, 0.5), (9.0, 1)])
def test_the_trainer_unscales_once(grad_norm, expected):
    scaler = real_scaler()
    made = trainer([[3, 4]], NORM, scaler=scaler, grad_norm=grad_norm)
    made._callbacks.insert(0, spy := mock.Mock(**{"on_backward.return_value": False}))
    with mock.patch.object(scaler, "unscale_", wraps=scaler.unscale_) as unscale:
        assert total(made) == approx([0.6 * expected, 0.8 * expected])
    assert unscale.call_count == 1
    assert spy.on_batch.call_args.kwargs["batch_grad_norm"] == (5 if grad_norm else None)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("group", [1, 2, 3, 4])
def test_accumulation_under_a_scaler_matches_the_stock_trainer_without(group, explicit):
    gradients = [[1, 2], [3, -4], [5, 6], [-7, 8], [9, 10]]
    settings = {"num_gradient_accumulation_steps": group}
    stock = trainer(gradients, None, cls=GradientDescentTrainer, **settings)
    callbacks = [MixedPrecisionBackwardCallback(None)] if explicit else []
    ours = trainer(
        gradients, {"type": "monitor"}, scaler=real_scaler(), callbacks=callbacks, **settings
    )
    assert total(ours) == approx(total(stock))


@needs_torch_2
@pytest.mark.parametrize("group", [1, 4])
def test_real_fp16_matches_fp32(tmp_path, group):
    settings = {"num_gradient_accumulation_steps": group, "optimizer": {"type": "sgd", "lr": 0.3}}
    full = train(tmp_path / "full", config({"type": "autoclip"}, **settings))
    settings.update(use_amp=True, callbacks=["snapshot"])
    half = train(tmp_path / "half", config({"type": "autoclip"}, **settings))
    assert snapshot(half)["scale"] == 65536
    assert column(half, "norm") != column(full, "norm")
    for key in ("norm", "threshold"):
        assert column(half, key) == approx(column(full, key), rel=0.05)


@needs_torch_2
def test_a_real_fp16_overflow(tmp_path):
    made = config({"type": "autoclip"}, use_amp=True, callbacks=["snapshot"])
    made["model"].update(type="spiky_tagger", batch=3, factor="1e4")
    run = train(tmp_path / "run", made)
    skipped = column(run, "skipped")
    assert skipped[:4] == [False, False, True, False]  # Later steps may overflow by themselves.
    assert snapshot(run)["scale"] == 65536 / 2 ** sum(skipped)
    assert snapshot(run)["clipper"]["rule"]["parts"]["global"]["recorded"] == 20 - sum(skipped)


@needs_torch_2
def test_an_unpacked_lstm_trains_in_fp16():
    made = trainer([[1, 1]], NORM, use_amp=True)
    lstm, seen = torch.nn.LSTM(4, 4), []
    made.model.lstm, made._has_lstm = lstm, True
    made.optimizer.add_param_group({"params": list(lstm.parameters())})

    def forward(gradient):
        seen.append(torch.ones(2, 2) @ torch.ones(2, 2))
        return {"loss": lstm(torch.ones(3, 2, 4))[0].float().mean()}

    made.model.forward = forward
    assert made.train()["training_grad_norm_max"] > 0
    assert seen[0].dtype == torch.float16 and torch.backends.mkldnn.enabled


@pytest.mark.skipif(TORCH >= (2, 3), reason="needs the pinned stack")
def test_cpu_amp_is_refused_on_old_torch():
    with pytest.raises(ConfigurationError, match=r"use_amp.*torch 2\.3"):
        trainer([[1, 1]], NORM, use_amp=True)
