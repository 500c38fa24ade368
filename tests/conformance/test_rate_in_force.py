"""While the rate is lowered, each framework shows the rate in force."""

import json
import logging
from importlib.util import find_spec

import pytest
import torch
from pytest import approx

from allennlp_clip.frameworks.deepspeed import attach as attach_to_engine
from tests.conformance import adapters
from tests.conformance.plan import Plan
from tests.support import oracle
from tests.support.engines import start_deepspeed, zero_config
from tests.support.processes import on_ranks

CEILINGS = pytest.mark.parametrize("ceiling, shown", [(0.01, approx(0.01)), (10, None)])


def under(ceiling, folder, **more):
    return Plan({"type": "monitor", "max_learning_rate": ceiling}, oracle.rows(), folder, **more)


@CEILINGS
def test_a_plain_loop_can_ask_for_it(tmp_path, ceiling, shown):
    pipeline = adapters.plain(under(ceiling, tmp_path)).pipeline
    assert pipeline.last_result.lowered_rate == shown
    assert pipeline.take_metrics().get("gradient_clipping/learning_rate_in_force") == shown


@pytest.mark.slow
@CEILINGS
def test_hugging_face_logs_it_beside_its_own(tmp_path, ceiling, shown):
    pytest.importorskip("accelerate")
    adapters.huggingface(under(ceiling, tmp_path, save_at=6), logging_strategy="steps")
    state = json.loads((tmp_path / "checkpoint-6" / "trainer_state.json").read_text())
    last = state["log_history"][-1]
    assert last["learning_rate"] == oracle.LR and last.get("learning_rate_in_force") == shown


@pytest.mark.slow
@CEILINGS
def test_lightning_has_it_in_the_progress_bar(tmp_path, ceiling, shown):
    pl = pytest.importorskip("lightning.pytorch")

    class Bar(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            self.metrics = dict(trainer.progress_bar_metrics)

    adapters.lightning(under(ceiling, tmp_path), [bar := Bar()])
    assert bar.metrics.get("lr_in_force") == shown


@pytest.mark.slow
@pytest.mark.parametrize("ceiling", [0.01, 10])
def test_allennlp_has_it_in_the_progress_bar(tmp_path, capsys, ceiling):
    pytest.importorskip("allennlp")
    adapters.allennlp(under(ceiling, tmp_path))
    assert ("lr_in_force: 0.0100" in capsys.readouterr().err) == (ceiling == 0.01)


def _deepspeeds_console(rank, folder):
    deepspeed, lines = start_deepspeed(), []
    model = torch.nn.Linear(2, 1)
    config = zero_config(0, steps_per_print=1, gradient_accumulation_steps=1, gradient_clipping=0)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    attach_to_engine({"type": "monitor", "max_learning_rate": 0.01}, engine, folder)
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    deepspeed.utils.logger.addHandler(handler)
    deepspeed.utils.logger.setLevel(logging.INFO)
    engine.backward(engine(torch.ones(1, 2)).sum())
    engine.step()
    assert "lr=[0.5]" in lines[-2] and lines[-1].endswith("step=1, lr_in_force=0.01"), lines


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
def test_deepspeed_prints_it_after_its_own(tmp_path):
    on_ranks(_deepspeeds_console, tmp_path, 1, tmp_path)
