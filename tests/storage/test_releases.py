"""
What the releases `a027601` and `49a87c7` wrote in each framework opens whole, and trains on.

Each release wrote its folder of `tests/fixtures` by running `write` on each adapter.
"""

import json
import shutil
from dataclasses import replace

import torch
from pytest import approx

import allennlp_clip
from allennlp_clip.gradients.tensors.compat import TORCH
from tests.conformance.adapters import every_adapter, needs
from tests.conformance.plan import our_warnings
from tests.conformance.test_divergence import HIGH_RATE, NAN_WEIGHT, Faulty, loss_of, plan
from tests.support import oracle
from tests.support.logs import ROOT, column, steps

FIXTURES = ROOT / "tests" / "fixtures"
FRAMEWORKS = "plain", "lightning", "huggingface", "deepspeed", "allennlp"
STEPS, SAVED = 120, 100
FAULT = {"a027601": 60, "49a87c7": 80}


def ruinous_adam(parameters):
    Faulty.optimizer = torch.optim.Adam(parameters, 10)
    return Faulty.optimizer


def released_plan(release, name, folder):
    """In each, the run is rolled back, and its rate is lowered: by `auto`, or by the guard."""
    x, weight = oracle.rows(STEPS, spike=None)
    weight[FAULT[release]] = {"auto": NAN_WEIGHT, "monitor": HIGH_RATE}[name]
    block = {"type": name, "on_divergence": "rollback"}
    made = plan(block, (x, weight), folder, save_at=SAVED, own_limit=False)
    return replace(made, new_optimizer=ruinous_adam) if name == "auto" else made


def write(release, adapter, name):
    folder = FIXTURES / release / f"{adapter.name}_{name}"
    trained = adapter.train(released_plan(release, name, folder))
    ending = {"loss": loss_of(trained), "weights": [each.tolist() for each in trained.weights]}
    (folder / "ending.json").write_text(json.dumps(ending))


def resumed(release, adapter, name, folder):
    kept = FIXTURES / release / f"{adapter.name if adapter.name in FRAMEWORKS else 'plain'}_{name}"
    run = shutil.copytree(kept, folder / name)
    with our_warnings() as warnings:
        trained = adapter.train(replace(released_plan(release, name, run), resume=True))
    assert all("Next time" in warning for warning in warnings)
    assert steps(run)[:SAVED] == steps(kept)[:SAVED] and len(steps(run)) == STEPS
    for each in (kept, run):
        assert len(allennlp_clip.report(each).rollbacks) == 1
    factors = (column(each, "learning_rate_factor")[SAVED:] for each in (run, kept))
    return trained, json.loads((kept / "ending.json").read_text()), *factors


@needs("whole steps")
def a_lowered_rate_resumes_to_the_same_weights(adapter, folder):
    for release in FAULT:
        trained, ending, factors, expected = resumed(release, adapter, "monitor", folder / release)
        assert factors == approx(expected, rel=1e-4) and max(factors) < 0.1
        for weights, want in zip(trained.weights, ending["weights"]):
            assert torch.allclose(weights, torch.tensor(want), atol=1e-5)


@needs("whole steps")
def a_rate_that_auto_lowered_stays_low(adapter, folder):
    for release in FAULT:
        trained, ending, factors, expected = resumed(release, adapter, "auto", folder / release)
        assert min(expected) / 4 < min(factors) <= max(factors) < 4 * max(expected)
        assert loss_of(trained) < 2 * ending["loss"]
    assert factors == approx([expected[0]] * len(factors))  # That release went on adjusting it.


test_release = every_adapter(
    [
        a_lowered_rate_resumes_to_the_same_weights,
        a_rate_that_auto_lowered_stays_low,
    ]
)


def test_a_whole_model_that_was_pickled_with_our_hooks_still_loads():
    options = {"weights_only": False} if TORCH >= (1, 13) else {}
    model = torch.load(FIXTURES / "49a87c7" / "model_after_a_nan.pt", **options)
    assert model._forward_hooks
    assert model(torch.ones(2)).item() == approx((model[0].weight.sum() + model[0].bias).item())
