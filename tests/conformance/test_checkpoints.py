"""Each framework's own rotation runs, and at most one good checkpoint is spared."""

import math
import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from pytest import approx

from allennlp_clip import DivergenceError, NonFiniteGradientError, Pipeline
from tests.callbacks.test_guard import FALLING, NOISE, STOP
from tests.callbacks.test_wrappers import Line
from tests.conformance import adapters
from tests.conformance.plan import our_warnings
from tests.conformance.test_divergence import FAULT, NAN_WEIGHT, STEPS, Faulty, data, plan


def lasting_garbage():
    rows = data(2, STEPS)
    rows[1][FAULT:, 2:] = 1
    return rows


@pytest.mark.slow
def test_hugging_face_does_not_rotate_the_last_good_checkpoint_away(tmp_path):
    pytest.importorskip("accelerate")
    with pytest.raises(DivergenceError) as stopped:
        adapters.huggingface(
            plan(STOP, lasting_garbage(), tmp_path, save_at=10), save_total_limit=1
        )
    assert Path(stopped.value.checkpoint).name in ("checkpoint-130", "checkpoint-140")
    assert Path(stopped.value.checkpoint).is_dir() and not (tmp_path / "checkpoint-100").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["{step}", "same"])
def test_lightning_neither_removes_nor_overwrites_it(tmp_path, name):
    pl = pytest.importorskip("lightning.pytorch")
    from allennlp_clip.frameworks.lightning import GradientClipping

    class Module(pl.LightningModule, Line):
        def training_step(self, batch, index):
            self.log("reward", 3 - FALLING[index] if index < FAULT else NOISE[index] / 2)
            return Line.forward(self)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001)

    saving = pl.callbacks.ModelCheckpoint(
        tmp_path, name, every_n_train_steps=10, enable_version_counter=False
    )
    callbacks = [GradientClipping({**STOP, "divergence_metric": "+reward"}, tmp_path), saving]
    trainer = pl.Trainer(
        max_steps=STEPS, callbacks=callbacks, logger=False, enable_progress_bar=False
    )
    with pytest.raises(DivergenceError) as stopped:
        trainer.fit(Module(), [0] * STEPS)
    assert torch.load(stopped.value.checkpoint)["global_step"] == approx(135, abs=5)
    assert len(list(tmp_path.glob("*.ckpt"))) == 2


def finite_checkpoints(paths, load):
    states = {path.name: load(path) for path in paths}
    return {name: all(v.isfinite().all() for v in each.values()) for name, each in states.items()}


@pytest.mark.slow
@pytest.mark.parametrize("fault, kept", [(None, [240, 260]), (99, [80, 120, 140])])
def test_by_default_hugging_face_keeps_its_limit_and_one_finite_checkpoint(tmp_path, fault, kept):
    pytest.importorskip("accelerate")
    from safetensors.torch import load_file

    rows = data()
    rows[1][fault or 0] = NAN_WEIGHT if fault else 1
    with pytest.raises(NonFiniteGradientError) if fault else nullcontext():
        adapters.huggingface(plan("monitor", rows, tmp_path, save_at=20), save_total_limit=2)
    found = finite_checkpoints(
        tmp_path.glob("checkpoint-*"), lambda path: load_file(path / "model.safetensors")
    )
    assert found == {f"checkpoint-{step}": not fault or step < fault for step in kept}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["{step}", "same"])
@pytest.mark.parametrize("fault", [None, 39])
def test_by_default_so_does_lightning(tmp_path, name, fault):
    pl = pytest.importorskip("lightning.pytorch")
    from allennlp_clip.frameworks.lightning import GradientClipping

    class Module(pl.LightningModule, Line):
        def training_step(self, batch, index):
            return Line.forward(self)

        def optimizer_step(self, epoch, index, *args):
            super().optimizer_step(epoch, index, *args)
            if index == fault:  # After the step, and before its checkpoint.
                self.weight.data.fill_(math.nan)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001)

    saving = pl.callbacks.ModelCheckpoint(
        tmp_path, name, every_n_train_steps=10, enable_version_counter=False
    )
    callbacks = [GradientClipping({"type": "monitor"}, tmp_path), saving]
    trainer = pl.Trainer(max_steps=80, callbacks=callbacks, logger=False, enable_progress_bar=False)
    trainer.fit(Module(), [0] * 80)
    found = finite_checkpoints(tmp_path.glob("*.ckpt"), lambda p: torch.load(p)["state_dict"])
    assert sorted(found.values()) == ([False, True] if fault else [True])


@pytest.mark.slow
def test_hugging_face_spares_one_at_most_when_the_loss_steps_up(tmp_path):
    pytest.importorskip("accelerate")

    class SteppingUp(Faulty):
        def forward(self, x, weight, labels=None):
            return super().forward(x, weight) + (weight[0] - 1)

    rows = data()
    rows[1][120:] = 1.2
    run = replace(plan(STOP, rows, tmp_path, save_at=10), new_model=SteppingUp)
    adapters.huggingface(run, save_total_limit=2)
    assert len(list(tmp_path.glob("checkpoint-*"))) <= 3


@pytest.mark.slow
def test_hugging_face_rotates_an_older_runs_checkpoints_as_it_would_alone(tmp_path):
    pytest.importorskip("accelerate")
    kept = []
    for block in (None, STOP):
        folder = tmp_path / str(len(kept))
        for step in (500, 1000):
            (folder / f"checkpoint-{step}").mkdir(parents=True)
            os.utime(folder / f"checkpoint-{step}", (step, step))
        rows = [each[:60] for each in data()]
        adapters.huggingface(plan(block, rows, folder, save_at=10), save_total_limit=2)
        kept.append({path.name for path in folder.glob("checkpoint-*")})
    assert kept[0] <= kept[1] and len(kept[1]) <= 3


@pytest.mark.slow
def test_lightning_still_has_its_last_checkpoint_if_it_dies_while_it_saves(tmp_path):
    pl = pytest.importorskip("lightning.pytorch")
    from allennlp_clip.frameworks.lightning import GradientClipping

    class Module(pl.LightningModule, Line):
        def training_step(self, batch, index):
            return Line.forward(self)

        def on_save_checkpoint(self, checkpoint):
            if self.global_step == 40:
                raise OSError("The disk is full.")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001)

    saving = pl.callbacks.ModelCheckpoint(
        tmp_path, every_n_train_steps=10, save_top_k=0, save_last=True
    )
    callbacks = [GradientClipping(STOP, tmp_path), saving]
    trainer = pl.Trainer(max_steps=80, callbacks=callbacks, logger=False, enable_progress_bar=False)
    with pytest.raises(OSError, match="disk is full"):
        trainer.fit(Module(), [0] * 80)
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 30


def stopped_with(saves, before_the_end=lambda: None):
    """Trains until the guard stops the run. `saves` maps a step to its checkpoint's path."""
    model = Line()
    optimizer, pipeline = torch.optim.SGD(model.parameters(), 0.001), Pipeline(STOP)
    with pytest.raises(DivergenceError) as stopped:
        for step in range(1, 400):
            model().backward()
            loss = FALLING[step] if step <= FAULT else 50 * NOISE[step]
            pipeline.before_step(model, optimizer, loss=loss)
            pipeline.after_step()
            if step in saves:
                pipeline.note_checkpoint(saves[step])
                saves[step].write_text(str(step))
            if step == FAULT + 15:
                before_the_end()
    return stopped.value.checkpoint


def test_a_checkpoint_that_was_overwritten_is_not_called_good(tmp_path):
    """As under DeepSpeed with one tag, where nothing is spared."""
    first, second = tmp_path / "first", tmp_path / "second"
    assert stopped_with({100: first, FAULT + 10: second}) == str(first)
    assert stopped_with({100: first, FAULT + 10: first}) is None
    assert stopped_with({100: first, FAULT + 10: second}, lambda: os.utime(first, (1, 1))) is None
    assert stopped_with({100: first, FAULT + 10: second}, first.unlink) is None


@pytest.mark.slow
@pytest.mark.parametrize("action, kept", [("ignore", [250, 260]), ("warn", [140, 250, 260])])
def test_allennlp_spares_one_unless_nothing_is_judged(tmp_path, action, kept):
    pytest.importorskip("allennlp")
    from allennlp.training import Checkpointer

    saving = Checkpointer(str(tmp_path), False, save_every_num_batches=10)
    run = plan({"type": "monitor", "on_divergence": action}, lasting_garbage(), tmp_path)
    with our_warnings() as warnings:
        adapters.allennlp(run, checkpointer=saving)
    assert sorted(batch for _, batch in saving._find_all_checkpoints()) == kept
    assert len(warnings) == (action == "warn")


@pytest.mark.slow
def test_allennlp_loses_no_checkpoint_whose_name_begins_with_anothers(tmp_path):
    pytest.importorskip("allennlp")
    from allennlp.training import Checkpointer

    class Twice(Checkpointer):
        def maybe_save_checkpoint(self, trainer, epochs, batches):
            if batches in (10, 90, 100):
                self.save_checkpoint(trainer)

    saving = Twice(str(tmp_path), keep_most_recent_by_count=1)
    adapters.allennlp(plan(STOP, data(), tmp_path), checkpointer=saving)
    assert saving._find_all_checkpoints() == {(0, 90), (0, 100)}
