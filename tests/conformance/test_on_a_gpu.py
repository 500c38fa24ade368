"""Each framework's adapter on a pretend GPU. A plain loop runs the whole suite on them."""

from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from tests.conformance import adapters, test_divergence, test_promises, test_rate
from tests.conformance.plan import DEVICE, PinnedPlan, Plan
from tests.support import pretend
from tests.support.oracle import rows
from tests.support.tensors import needs_torch_2

pytestmark = [
    pytest.mark.slow,
    needs_torch_2,
    pytest.mark.skipif(DEVICE != "cpu", reason="the whole suite is running on a real one"),
]


def on_a_gpu(train, plan, *arguments, **more):
    """The framework believes that it is on the CPU, so it must not move or check any tensor."""
    with pretend.pretend_devices(), ExitStack() as stack:
        if train is adapters.lightning:
            stack.enter_context(
                mock.patch("lightning.pytorch.strategies.strategy._optimizer_to_device")
            )
        if train is adapters.huggingface:
            from transformers import Trainer

            def training_step(*given, stock=Trainer.training_step):
                return stock(*given).cpu()

            stack.enter_context(mock.patch.object(Trainer, "training_step", training_step))
        return train(PinnedPlan(**vars(plan)), *arguments, **more)


class Pretending(adapters.Adapter):
    is_on_a_gpu = True

    @property
    def name(self):
        return self.train.args[0].__name__


@pytest.fixture(params=["accelerate", "lightning", "huggingface", "allennlp"])
def adapter(request):
    (real,) = (adapter for adapter in adapters.ADAPTERS if adapter.name == request.param)
    if not find_spec(real.package):
        pytest.skip(f"needs {real.package}")
    return Pretending(partial(on_a_gpu, real.train), real.package, real.lacks)


@pytest.mark.parametrize(
    "scenario",
    [
        test_promises.a_spike_and_a_nan_across_a_resume,
        test_rate.auto_goes_back_from_a_ruinous_rate_and_resumes_exactly,
        test_divergence.a_resume_after_a_roll_back_keeps_the_rate_held,
    ],
)
def test_scenarios(adapter, scenario, tmp_path):
    scenario(adapter, tmp_path)


def test_a_step_waits_once_more_than_without_us(adapter, tmp_path):
    def waits(block, steps):
        folder = tmp_path / f"{block}{steps}"
        plan = Plan(block, rows(steps, spike=None), folder, new_optimizer=torch.optim.Adam)
        plan.own_limit = False
        adapter.train(plan)
        return len(pretend.waits)

    ours, stock = (waits(block, 15) - waits(block, 5) for block in ("auto", None))
    assert ours - stock == 10
