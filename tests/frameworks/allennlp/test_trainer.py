import inspect
import logging
import math
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from allennlp.training import GradientDescentTrainer, Trainer
from pytest import approx

from allennlp_clip import (
    ClippingGradientDescentTrainer,
    GradientClipper,
    NonFiniteGradientError,
    NormClipper,
    report,
)
from tests.support import runs
from tests.support.runs import column, config, metrics, snapshot, train
from tests.support.tensors import EVERY_TYPE, NORM, history
from tests.support.trainers import total, trainer

DOTTED = "allennlp_clip.ClippingGradientDescentTrainer"

Trainer.register("test_stock", constructor="from_partial_objects")(GradientDescentTrainer)


@pytest.mark.parametrize("method", ["__init__", "from_partial_objects"])
def test_signatures_are_the_stock_ones_plus_the_clipper(method):
    ours, stock = (
        list(inspect.signature(getattr(cls, method)).parameters.values())
        for cls in (ClippingGradientDescentTrainer, GradientDescentTrainer)
    )
    assert [ours.pop(-2).name, ours.pop(-2).name] == ["gradient_clipper", "amp_dtype"]
    assert ours == stock


@pytest.mark.parametrize("settings", [{}, {"grad_norm": 0.1, "grad_clipping": 0.001}])
def test_without_a_block_training_is_stock_bit_for_bit(tmp_path, settings):
    ours = train(tmp_path / "ours", config(callbacks=["snapshot"], **settings))
    stock = train(tmp_path / "stock", config(type="test_stock", callbacks=["snapshot"], **settings))
    runs.assert_same_weights(snapshot(ours)["weights"], snapshot(stock)["weights"])
    assert metrics(ours).keys() == metrics(stock).keys()
    assert {p.name for p in ours.iterdir()} == {p.name for p in stock.iterdir()}
    states = [torch.load(run / "training_state_e2_b0.th") for run in (ours, stock)]
    assert states[0].keys() == states[1].keys()


def test_monitor_changes_nothing(tmp_path):
    ours = train(tmp_path / "ours", config("monitor", callbacks=["snapshot"]))
    stock = train(tmp_path / "stock", config(type="test_stock", callbacks=["snapshot"]))
    runs.assert_same_weights(snapshot(ours)["weights"], snapshot(stock)["weights"])
    assert "training_clip_threshold" not in metrics(ours)


def test_norm_trains_as_stock_grad_norm_does(tmp_path):
    settings = {"callbacks": ["snapshot"], "optimizer": {"type": "sgd", "lr": 1}}
    block = {**NORM, "max_norm": 0.1}
    ours = train(tmp_path / "ours", config(block, type="clipping_gradient_descent", **settings))
    stock = train(tmp_path / "stock", config(type="test_stock", grad_norm=0.1, **settings))
    assert all(column(ours, "clipped"))
    for name, weight in snapshot(stock)["weights"].items():
        assert torch.allclose(snapshot(ours)["weights"][name], weight, atol=1e-4)


def test_accumulated_gradients_are_clipped_once_after_the_sum():
    made = trainer([[3, 4], [-3, 0]], NORM, num_gradient_accumulation_steps=2)
    assert total(made) == approx([0, 1])


def test_grad_norm_acts_first_and_the_log_says_so(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        made = trainer([[3, 4], [math.inf, 1]], {**NORM, "max_norm": 3}, tmp_path, grad_norm=2.0)
    assert caplog.text.count("grad_norm (2) acts first") == 1
    assert caplog.text.count("Gradient clipper: norm(max_norm=3.0") == 1
    assert total(made) == approx([1.2, 1.6])
    first, second = runs.steps(tmp_path)
    assert (first["norm"], first["norm_before_grad_norm"], second["skipped"]) == (
        approx(2),
        5,
        True,
    )


def test_a_subclass_that_changes_gradients_is_still_clipped():
    class Amplifying(ClippingGradientDescentTrainer):
        def rescale_gradients(self):
            norm = super().rescale_gradients()
            self.model.weight.grad.data *= 100
            return norm

    assert total(trainer([[0.3, 0.4]], NORM, cls=Amplifying)) == approx([0.6, 0.8])


def test_a_subclass_with_a_loop_of_its_own_is_clipped_and_logged(tmp_path):
    class OwnLoop(ClippingGradientDescentTrainer):
        def rescale_gradients(self):
            super().rescale_gradients()
            self.model.weight.grad.data *= 100

        def train(self):
            for batch in self.data_loader:
                self.batch_outputs(batch, for_training=True)["loss"].backward()
                self.rescale_gradients()
                self.clip_gradient()
                self.optimizer.step()

    assert total(trainer([[0.3, 0.4]], NORM, tmp_path, cls=OwnLoop)) == approx([0.6, 0.8])
    assert column(tmp_path, "norm") == approx([50])


def test_a_loop_that_never_clips_is_told(caplog):
    made = trainer([], NORM)
    for _ in range(5):
        made.rescale_gradients()
    assert caplog.text.count("never calls clip_gradient()") == 1


def test_a_rule_gets_the_folder_and_the_model(tmp_path):
    @GradientClipper.register("test_extras")
    class Curious(NormClipper):
        def __init__(self, serialization_dir: str, model: torch.nn.Module):
            super().__init__(1)
            Path(serialization_dir, type(model).__name__).touch()

    assert (train(tmp_path / "run", config("test_extras")) / "SimpleTagger").exists()


def test_stepping_by_hand_calls_the_clipper_once():
    made = trainer([], {"type": "autoclip"})
    for _ in range(2):
        made.model.weight.grad = torch.tensor([3.0, 4])
        made.rescale_gradients()
        made.clip_gradient()
    assert history(made.gradient_clipper.state_dict()) == [5, 5]


def test_the_optimizer_decides_which_parameters_count():
    made = trainer([[3, 0]], NORM)
    made.model.foreign = torch.nn.Parameter(torch.zeros(1))
    outside = torch.zeros(1).requires_grad_()
    made.optimizer.add_param_group({"params": [outside]})
    forward = made.model.forward
    made.model.forward = lambda gradient: {
        "loss": forward(gradient)["loss"] + 4 * outside.sum() + 99 * made.model.foreign.sum()
    }
    assert [*total(made), -outside.item()] == approx([0.6, 0, 0.8])


def test_epoch_metrics(tmp_path):
    made = config(
        {"type": "autoclip", "percentile": 50}, callbacks=[{"type": "poison", "steps": [4]}]
    )
    run = train(tmp_path / "run", made)
    for epoch in range(2):
        steps = [step for step in runs.steps(run) if step["epoch"] == epoch]
        norms = [step["norm"] for step in steps if not step["skipped"]]
        expected = {
            "training_grad_norm_median": np.median(norms),
            "training_grad_norm_max": max(norms),
            "training_clip_rate": np.mean([step["clipped"] for step in steps]),
            "training_clip_threshold": steps[-1]["threshold"],
            "training_skipped_steps": 1 - epoch,
        }
        found = metrics(run, f"metrics_epoch_{epoch}.json")
        assert {key: found[key] for key in expected} == approx(expected)
    assert {key: metrics(run)[key] for key in expected} == approx(expected)


def test_an_epoch_without_norms_does_not_repeat_the_last_ones(tmp_path):
    callbacks = [{"type": "poison", "steps": list(range(11, 21))}]
    found = metrics(train(tmp_path / "run", config(NORM, callbacks=callbacks)))
    assert found["training_skipped_steps"] == 10
    assert "training_grad_norm_max" not in found


def test_too_many_skips_stop_training(tmp_path):
    made = trainer([[1, 1]] + [[math.nan, 0]] * 9, {**NORM, "max_consecutive_skips": 2}, tmp_path)
    with pytest.raises(NonFiniteGradientError, match="Step 4"):
        made.train()
    assert column(tmp_path, "skipped") == [False, True, True, True]


def test_a_nan_loss_is_explained(tmp_path):
    made = config({**NORM, "on_nonfinite": "error"})
    made["model"].update(type="spiky_tagger", batch=4, factor="nan")
    with pytest.raises(NonFiniteGradientError, match="Step 4: the loss is nan"):
        train(tmp_path / "run", made)
    last = runs.steps(tmp_path / "run")[-2]
    line = f"step 3: norm {last['norm']:.4g}, largest gradient in '{last['largest']}'"
    assert line in (tmp_path / "run" / "out.log").read_text()


@pytest.mark.parametrize("block", EVERY_TYPE.values(), ids=EVERY_TYPE)
def test_a_sparse_embedding_trains_without_densifying(tmp_path, block):
    made = config(block, optimizer={"type": "dense_sparse_adam", "lr": 0.02})
    made["trainer"]["callbacks"] = ["expect_sparse"]
    made["model"]["text_field_embedder"]["token_embedders"]["tokens"]["sparse"] = True
    with mock.patch.object(torch.Tensor, "to_dense", side_effect=AssertionError):
        assert metrics(train(tmp_path / "run", made))["training_accuracy"] > 0.6


@pytest.mark.parametrize("amp", [False, pytest.param(True, marks=runs.needs_torch_2)])
@pytest.mark.parametrize("name", ["gradient_descent", "clipping_gradient_descent", DOTTED])
def test_find_lr_clips(tmp_path, amp, name):
    made = config({**NORM, "max_norm": 0.01}, use_amp=amp, type=name)
    norms, step = [], torch.optim.Adam.step

    def spy(optimizer):
        gradients = [p.grad.flatten() for p in optimizer.param_groups[0]["params"]]
        norms.append(float(torch.cat(gradients).norm()))
        step(optimizer)

    arguments = [runs.write(tmp_path / "lr", made), "-s", tmp_path / "lr", "--num-batches", 11]
    with mock.patch("allennlp.training.optimizers.AdamOptimizer.step", spy):
        runs.allennlp("find-lr", *arguments, "--end-lr", 0.01)
    assert norms == approx([0.01] * 12, rel=1e-4)
    assert [path.name for path in (tmp_path / "lr").iterdir()] == ["lr-losses.png"]


def test_a_clipper_can_be_passed_as_an_object():
    assert total(trainer([[3, 4]], None, gradient_clipper=NormClipper(1))) == approx([0.6, 0.8])


def test_the_report_has_the_parts_and_the_log_what_grad_norm_did(tmp_path):
    trainer([[3, 4], [0.1, 0]], {**NORM, "scope": "parameter"}, tmp_path, grad_norm=2.0).train()
    (part,) = report(tmp_path).parts.values()
    assert part == approx({"clip_rate": 0.5, "norm_max": 2, "threshold": 1}, rel=1e-5)
    assert column(tmp_path, "norm_before_grad_norm")[0] == approx(5)


def test_the_progress_bar_shows_a_nan_batch_and_the_skips(tmp_path, capsys):
    made = config(NORM, num_epochs=1)
    made["model"].update(type="spiky_tagger", batch=runs.STEPS, factor="nan")
    train(tmp_path / "run", made)
    assert re.search(r"batch_loss: nan.*skipped_steps: 1", capsys.readouterr().err)
