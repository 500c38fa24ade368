import signal

import pytest
import torch
from allennlp.common.checks import ConfigurationError

from tests.support import runs
from tests.support.runs import column, config, metrics, snapshot, train, train_process
from tests.support.tensors import NORM, real_scaler
from tests.support.trainers import trainer

BLOCK = {"type": "autoclip", "percentile": 50}
KEYS = ["grad_norm_median", "grad_norm_max", "clip_rate", "clip_threshold", "skipped_steps"]


class Stop(Exception):
    pass


def resumable(block, kill_at, every, **more):
    return config(
        block,
        num_epochs=3,
        checkpointer={"save_every_num_batches": every},
        callbacks=[{"type": "kill", "step": kill_at}, "snapshot"],
        **more,
    )


def interrupt(folder, made, monkeypatch, *flags):
    """As a kill, but without the cost of a process."""

    def stop(*_):
        raise Stop

    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr("tests.support.plugins.os.kill", stop)
        train(folder, made, *flags)


def assert_same_run(resumed, whole):
    runs.assert_same_weights(snapshot(resumed)["weights"], snapshot(whole)["weights"])
    assert snapshot(resumed)["scale"] == snapshot(whole)["scale"]
    assert column(resumed, "step") == list(range(1, len(runs.steps(whole)) + 1))
    for key in ("epoch", "norm", "threshold", "clipped", "loss", "norm_after"):
        assert column(resumed, key) == column(whole, key)
    for epoch in range(3):
        first, second = (metrics(run, f"metrics_epoch_{epoch}.json") for run in (resumed, whole))
        assert [first[f"training_{key}"] for key in KEYS] == [second[f"training_{k}"] for k in KEYS]
    assert not (resumed / "gradient_clipping_error.txt").exists()


@pytest.mark.parametrize("every", [None, 4], ids=["between epochs", "mid-epoch"])
def test_a_real_kill(tmp_path, every):
    made = resumable(BLOCK, 17, every)
    assert train_process(tmp_path / "run", made, check=False).returncode == -signal.SIGKILL
    assert column(tmp_path / "run", "step")[-1] == 17
    train(tmp_path / "run", made, "--recover")
    assert_same_run(tmp_path / "run", train(tmp_path / "whole", resumable(BLOCK, 0, every)))


@pytest.mark.parametrize(
    "kill_at, every, more",
    [
        (3, None, {}),
        (9, 2, {"num_gradient_accumulation_steps": 3}),
        (17, 4, {"grad_norm": 0.3}),
        pytest.param(17, 4, {"use_amp": True}, marks=runs.needs_torch_2),
    ],
)
def test_other_ways_to_resume(tmp_path, monkeypatch, kill_at, every, more):
    block = {"type": "chain", "clippers": [{"type": "zclip", "warmup_steps": 3}, BLOCK]}
    interrupt(tmp_path / "run", resumable(block, kill_at, every, **more), monkeypatch)
    train(tmp_path / "run", resumable(block, kill_at, every, **more), "--recover")
    assert_same_run(tmp_path / "run", train(tmp_path / "whole", resumable(block, 0, every, **more)))


def test_a_block_can_be_added_to_a_run_that_had_none(tmp_path, monkeypatch):
    run = tmp_path / "run"
    interrupt(run, resumable(None, 17, None), monkeypatch)
    before = (run / "config.json").read_bytes()
    unmatched = {"type": "groups", "groups": [[["nothing"], NORM]]}
    with pytest.raises(ConfigurationError, match="matches no parameter"):
        train(run, resumable(unmatched, 17, None), "--recover")
    assert (run / "config.json").read_bytes() == before

    train(run, resumable(BLOCK, 17, None), "--recover")
    assert "history starts empty" in (run / "out.log").read_text()
    assert column(run, "step") == list(range(11, 31))
    assert not list(run.glob(".*"))


def checkpointed(folder, block, epochs, **more):
    from allennlp.training import Checkpointer

    checkpointer = Checkpointer(str(folder))
    return trainer([[3, 4]], block, folder, num_epochs=epochs, checkpointer=checkpointer, **more)


def test_the_scaler_is_restored(tmp_path):
    checkpointed(tmp_path, BLOCK, 3, scaler=real_scaler(init_scale=4.0, growth_interval=2)).train()
    resumed = checkpointed(tmp_path, BLOCK, 4, scaler=real_scaler())
    resumed.train()
    assert resumed._scaler.get_scale() == 16


def test_a_checkpoint_from_another_rule_is_taken(tmp_path, caplog):
    checkpointed(tmp_path, BLOCK, 1).train()
    checkpointed(tmp_path, NORM, 2).train()
    assert column(tmp_path, "threshold") == [5, 1] and "block has changed" in caplog.text


@pytest.mark.parametrize("key", ["gradient_clipper", "grad_scaler", "gradient_clipping_metrics"])
def test_a_newer_format_is_refused(tmp_path, key):
    checkpointed(tmp_path, BLOCK, 1, scaler=real_scaler()).train()
    path = tmp_path / "training_state_e1_b0.th"
    state = torch.load(path)
    state[key]["format_version"] += 1
    torch.save(state, path)
    with pytest.raises(ConfigurationError, match="newer"):
        checkpointed(tmp_path, BLOCK, 2, scaler=real_scaler()).train()


def test_resuming_without_the_clipper_warns(tmp_path, caplog):
    checkpointed(tmp_path, BLOCK, 1).train()
    checkpointed(tmp_path, None, 2).train()
    assert "goes on without it" in caplog.text
