"""The weights at the end of a step are the run's, at every step around a roll-back."""

from dataclasses import replace

import pytest
import torch

from allennlp_clip import DivergenceError
from tests.conformance import adapters
from tests.conformance.adapters import every_adapter, needs
from tests.conformance.plan import assert_same
from tests.conformance.test_divergence import GARBAGE, HIGH_RATE, ROLLBACK, loss_of, plan
from tests.support import oracle
from tests.support.logs import steps

FAULT, STEPS = 60, 240


def rows(fault, last_step=STEPS):
    x, weight = oracle.rows(STEPS, spike=None)
    weight[FAULT : FAULT + (25 if fault == GARBAGE else 1)] = fault
    return x[:last_step], weight[:last_step]


def moves(folder):
    return {line["step"]: line["rollback"] for line in steps(folder) if "rollback" in line}


@needs("whole steps")
def a_run_that_ends_has_the_weights_of_its_last_step(adapter, folder):
    """The oracle is the run without a block, ended at the step that was gone back to."""
    adapter.train(plan(ROLLBACK, rows(HIGH_RATE), folder))
    ((went_back, move),) = moves(folder).items()
    healthy = adapter.train(plan(None, rows(HIGH_RATE, move["to_step"]), folder))
    for last in range(went_back, went_back + 5):
        ended = adapter.train(plan(ROLLBACK, rows(HIGH_RATE, last), folder / str(last)))
        assert loss_of(ended) < 1.2 * loss_of(healthy)
        if last == went_back:
            assert_same(ended, healthy)


def resume_at(adapter, fault, step, folder):
    """Returns whether the resumed run went on. If it did, it ended about as well."""
    first = plan(ROLLBACK, rows(fault), folder / str(step), save_at=step)
    whole = adapter.train(first)
    try:
        resumed = adapter.train(replace(first, resume=True))
    except DivergenceError as error:
        assert "no healthy state to go back to" in str(error)
        return False
    assert loss_of(resumed) < loss_of(whole) + 0.02, step
    return True


@needs("whole steps")
def a_resume_goes_on_as_well_or_stops(adapter, folder):
    adapter.train(plan(ROLLBACK, rows(HIGH_RATE), folder))
    (went_back,) = moves(folder)
    assert not resume_at(adapter, HIGH_RATE, went_back - 1, folder)
    assert all(resume_at(adapter, HIGH_RATE, step, folder) for step in (went_back, went_back + 1))


test_rollback = every_adapter(
    [a_run_that_ends_has_the_weights_of_its_last_step, a_resume_goes_on_as_well_or_stops]
)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [HIGH_RATE, GARBAGE])
def test_a_resume_from_every_step_around_the_trouble(tmp_path, fault):
    plain = adapters.ADAPTERS[0]
    plain.train(plan(ROLLBACK, rows(fault), tmp_path))
    first, last = min(moves(tmp_path)), max(moves(tmp_path))
    for step in {event + offset for event in (FAULT, first, last) for offset in range(-1, 5)}:
        went_on = resume_at(plain, fault, step, tmp_path)
        assert went_on or (FAULT < step < last and step != first), step


@pytest.mark.slow
def test_hugging_face_hands_back_its_best_model(tmp_path):
    pytest.importorskip("accelerate")
    from safetensors.torch import load_file

    adapters.huggingface(plan(ROLLBACK, rows(HIGH_RATE), tmp_path))
    (went_back,) = moves(tmp_path)
    for last in range(went_back - 2, went_back + 4):
        folder = tmp_path / str(last)
        best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 20}
        trained = adapters.huggingface(
            plan(ROLLBACK, rows(HIGH_RATE, last), folder, save_at=20), **best
        )
        kept = [load_file(path)["net.first.weight"] for path in folder.glob("*/model.safetensors")]
        assert any(torch.equal(each, trained.weights[0]) for each in kept)
        assert loss_of(trained) < 0.2
