import pickle

import numpy as np
import pytest
import torch
from allennlp.training.learning_rate_schedulers import LearningRateScheduler

from tests.frameworks.allennlp.test_resume import interrupt
from tests.support import runs
from tests.support.runs import config, snapshot, train
from tests.support.tensors import NORM

SCHEDULERS = {
    "combined": {"schedulers": [[1, {"type": "noam", "model_size": 8, "warmup_steps": 5}],
                                [2, {"type": "cosine", "t_initial": 3}]]},
    "constant": {},
    "constant_with_warmup": {"num_warmup_steps": 2},
    "cosine": {"t_initial": 3},
    "cosine_hard_restarts_with_warmup": {"num_warmup_steps": 1, "num_training_steps": 9},
    "cosine_with_warmup": {"num_warmup_steps": 1, "num_training_steps": 9},
    "exponential": {"gamma": 0.5},
    "linear_with_warmup": {"warmup_steps": 5},
    "multi_step": {"milestones": [1, 2]},
    "noam": {"model_size": 64, "warmup_steps": 50},
    "polynomial_decay": {},
    "reduce_on_plateau": {"patience": 0, "mode": "max"},
    "slanted_triangular": {},
    "step": {"step_size": 1},
}  # fmt: skip


@pytest.mark.parametrize("block", [None, NORM], ids=["no block", "block"])
@pytest.mark.parametrize("name", LearningRateScheduler.list_available())
def test_every_scheduler_resumes(tmp_path, monkeypatch, name, block):
    def made(kill_at):
        settings = config(
            block,
            num_epochs=3,
            optimizer={"type": "sgd", "lr": 0.1, "momentum": 0.9},
            learning_rate_scheduler={"type": name, **SCHEDULERS[name]},
            momentum_scheduler={"type": "inverted_triangular", "cool_down": 2, "warm_up": 2},
            callbacks=[{"type": "kill", "step": kill_at}, "snapshot"],
        )
        settings["dataset_reader"]["max_instances"] = 16
        return {**settings, "validation_data_path": settings["train_data_path"]}

    interrupt(tmp_path / "run", made(5), monkeypatch)
    resumed, whole = train(tmp_path / "run", made(5), "--recover"), train(tmp_path / "all", made(0))
    runs.assert_same_weights(snapshot(resumed)["weights"], snapshot(whole)["weights"])


@runs.needs_torch_2
@pytest.mark.parametrize("command", ["train", "clip-rescue"])
def test_resuming_outlasts_another_librarys_use_of_the_allow_list(tmp_path, monkeypatch, command):
    def made(kill_at):
        scheduler = {"type": "cosine", "t_initial": 3}  # Its rates are NumPy's numbers.
        callbacks = [{"type": "kill", "step": kill_at}]
        return config(NORM, learning_rate_scheduler=scheduler, callbacks=callbacks)

    run = new = tmp_path / "run"
    interrupt(run, made(15), monkeypatch)
    with torch.serialization.safe_globals([np.dtype]):  # As Hugging Face's Trainer does on resume.
        pass
    assert np.dtype not in torch.serialization.get_safe_globals()
    if command == "train":
        train(run, made(15), "--recover")
    else:
        new = tmp_path / "new"
        monkeypatch.setattr("tests.support.plugins.os.kill", lambda *_: None)
        runs.allennlp("clip-rescue", run, "-s", new)
    assert runs.column(new, "step") == list(range(1, 2 * runs.STEPS + 1))


def test_reduce_on_plateau_reduces():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    scheduler = LearningRateScheduler.by_name("reduce_on_plateau")(optimizer, "min", 0.5, 1)
    for loss in (1, 2, 3):
        scheduler.step(loss)
    assert optimizer.param_groups[0]["lr"] == 0.5


@runs.needs_torch_2
def test_torch_load_still_refuses_other_objects(tmp_path):
    torch.save({"path": tmp_path}, tmp_path / "state")
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / "state")


def test_allennlps_helpers_take_bfloat16():
    from allennlp.modules import bimpm_matching
    from allennlp.nn import util

    scores, mask = torch.ones(1, 3).bfloat16(), torch.tensor([[True, True, False]])
    for memory_efficient in (False, True):
        found = util.masked_softmax(scores, mask, memory_efficient=memory_efficient)
        assert found.tolist() == [[0.5, 0.5, 0]]
    assert bimpm_matching.tiny_value_of_dtype(torch.bfloat16) == 1e-13


def test_all_of_allennlp_imports():
    from allennlp.common.plugins import import_plugins
    from allennlp.nn.parallel import DdpAccelerator

    import_plugins()
    assert "fairscale_fsdp" in DdpAccelerator.list_available()
