"""Mixed precision in the trainer."""

from unittest import mock

import pytest
import torch
from allennlp.training import GradientDescentTrainer
from allennlp.training.callbacks.backward import MixedPrecisionBackwardCallback
from pytest import approx

from allennlp_clip import ConfigurationError
from allennlp_clip.gradients.tensors.compat import TORCH
from tests.support.runs import column, config, needs_torch_2, snapshot, train
from tests.support.tensors import (
    NORM,
    history,
    real_scaler,
)
from tests.support.trainers import total, trainer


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
    assert len(history(snapshot(run)["clipper"])) == 20 - sum(skipped)


@needs_torch_2
def test_an_unpacked_lstm_trains_in_fp16():
    made = trainer([[1, 1]], NORM, use_amp=True)
    lstm, seen = torch.nn.LSTM(4, 4), []
    made.model.lstm = lstm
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


@needs_torch_2
@pytest.mark.parametrize("encoder", ["rnn", "lstm", "pytorch_transformer"])
def test_bfloat16_matches_fp32_without_a_scaler(tmp_path, encoder):
    def made(**more):
        settings = config("monitor", optimizer={"type": "sgd", "lr": 0.1}, **more)
        layers = {
            "input_dim": 32,
            "num_layers": 1,
            "dropout_prob": 0.0,
            "feedforward_hidden_dim": 8,
        }
        sizes = {"input_size": 32, "hidden_size": 16} if len(encoder) < 5 else layers
        settings["model"]["encoder"] = {"type": encoder, **sizes}
        return settings

    full = train(tmp_path / "full", made())
    half = train(
        tmp_path / "half", made(use_amp=True, amp_dtype="bfloat16", callbacks=["snapshot"])
    )
    assert snapshot(half)["scale"] is None
    assert column(half, "norm") != column(full, "norm")
    assert column(half, "norm") == approx(column(full, "norm"), rel=0.05)
