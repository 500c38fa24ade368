import math
from unittest import mock

from allennlp.training.callbacks import TensorBoardCallback, WandBCallback
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.tensors import NORM
from tests.support.trainers import trainer

# Intervals of three steps, and then a short one.
GRADIENTS = [[0.1, 0], [90, 0], [0.3, 0], [math.nan, 0], [0.5, 0], [0.4, 0], [7, 0]]
EXPECTED = {
    "norm": [0.3, 0.4, 7],
    "norm_max": [90, 0.5, 7],
    "threshold": [1, 1, 1],
    "clip_rate": [1 / 3, 0, 1],
    "skipped_steps": [0, 1, 0],
}


def test_tensorboard_gets_each_interval(tmp_path):
    writer = TensorBoardCallback(str(tmp_path), summary_interval=3)
    trainer(GRADIENTS, NORM, tmp_path, callbacks=[writer]).train()
    events = EventAccumulator(str(tmp_path / "log" / "train")).Reload()
    for key, values in EXPECTED.items():
        assert [e.value for e in events.Scalars(f"gradient_clipping/{key}")] == approx(values)
    steps = [
        [e.step for e in events.Scalars(t)] for t in ("gradient_clipping/norm", "train/batch_loss")
    ]
    assert steps[0][:2] == steps[1][:2]


def test_weights_and_biases_gets_each_interval(tmp_path):
    client = mock.MagicMock()
    (tmp_path / "config.json").write_text("{}")
    with mock.patch.dict("sys.modules", wandb=client):
        writer = WandBCallback(str(tmp_path), summary_interval=3, files_to_save=())
        trainer(GRADIENTS, NORM, tmp_path, callbacks=[writer]).train()
    logged = [call.args[0] for call in client.log.call_args_list]
    for key, values in EXPECTED.items():
        name = f"gradient_clipping/{key}"
        assert [scalars[name] for scalars in logged if name in scalars] == approx(values)


def test_the_installed_wandb_has_what_allennlp_calls():
    import wandb

    assert wandb.util.generate_id()


def test_the_progress_bar_shows_the_norm_and_the_clip_rate(capsys):
    trainer([[0.1, 0], [3, 4]], NORM).train()
    assert "grad_norm: 5.0000, clip_rate: 0.5000" in capsys.readouterr().err
