"""A roll-back is whole. The oracle is a deep copy of the run, made when the snapshot is."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from torch.optim.swa_utils import AveragedModel

from allennlp_clip import ConfigurationError, DivergenceError, attach
from tests.conformance import adapters
from tests.conformance.test_divergence import FAULT, FAULTS, ROLLBACK, data, loss_of, plan
from tests.support.logs import column
from tests.support.tensors import needs_torch_2


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))


def train(model, optimizer, clipping, steps, after_each=lambda: None, offset=0):
    for x in torch.randn(steps, 32, 64):
        optimizer.zero_grad()
        loss = (model(x)[:, 0] - x[:, 0] - offset * x[:, 1]).square().mean()
        loss.backward()
        clipping.observe(loss)
        optimizer.step()
        after_each()
    return loss.item()


def ruin(model):
    for each in model.parameters():
        each.data.fill_(math.nan)


def test_a_group_that_was_added_since_the_snapshot_goes_back_too():
    model = new_model()
    model[0].requires_grad_(False)
    optimizer, frozen = torch.optim.Adam(model[2].parameters(), 0.01), model[0].weight.clone()
    clipping = attach(ROLLBACK, model, optimizer)
    train(model, optimizer, clipping, 60)
    optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
    train(model, optimizer, clipping, 3)
    ruin(model)
    train(model, optimizer, clipping, 1)
    assert torch.equal(model[0].weight, frozen) and model[0].weight not in optimizer.state


class ModelEma:
    def __init__(self, model):
        self.shadow_params = [each.detach().clone() for each in model.parameters()]

    def parameters(self):
        return self.shadow_params

    def update_parameters(self, model):
        for shadow, each in zip(self.shadow_params, model.parameters()):
            shadow.lerp_(each.detach(), 0.1)


@pytest.mark.parametrize("kind", [AveragedModel, ModelEma])
def test_an_average_of_the_weights_goes_back_too(kind):
    model = new_model()
    optimizer, average = torch.optim.Adam(model.parameters(), 0.01), kind(model)
    clipping = attach(ROLLBACK, model, optimizer, averages=[average])
    train(model, optimizer, clipping, 60, lambda: average.update_parameters(model))
    ruin(model)
    average.update_parameters(model)
    train(model, optimizer, clipping, 2, lambda: average.update_parameters(model))
    assert all(each.isfinite().all() for each in average.parameters())


def test_only_the_averages_that_were_given_go_back():
    model, other = new_model(), AveragedModel(new_model())
    optimizer, bare_copy = torch.optim.Adam(model.parameters(), 0.01), copy.deepcopy(model)
    clipping = attach(ROLLBACK, model, optimizer, averages=bare_copy)
    train(model, optimizer, clipping, 60)
    for each in (model, other, bare_copy):
        ruin(each)
    train(model, optimizer, clipping, 1)
    assert torch.equal(bare_copy[0].weight, new_model()[0].weight)
    assert other.module[0].weight.isnan().all()


@pytest.mark.parametrize("averages", ["ema", new_model().parameters(), [new_model]])
def test_averages_that_hold_no_weights_are_refused(averages):
    model = new_model()
    with pytest.raises(ConfigurationError, match=r"averages= got a \w+, which holds no weights"):
        attach(ROLLBACK, model, torch.optim.Adam(model.parameters()), averages=averages)


@pytest.mark.slow
def test_lightnings_own_average_goes_back(tmp_path):
    pl = pytest.importorskip("lightning.pytorch")
    averaging = pl.callbacks.WeightAveraging()
    trained = adapters.lightning(plan(ROLLBACK, FAULTS["nan"], tmp_path), [averaging])
    assert all(each.isfinite().all() for each in trained.weights)  # By now they are the average.


class Lookahead(torch.optim.Adam):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.slow = [p.detach().clone() for p in self.param_groups[0]["params"]]

    def step(self):
        super().step()
        for slow, fast in zip(self.slow, self.param_groups[0]["params"]):
            fast.data.copy_(slow.lerp_(fast.data, 0.5))


class Opaque(torch.Tensor):
    """Its numbers are in an attribute, which no copy of it copies."""

    def __new__(cls, codes):
        made = torch.Tensor._make_wrapper_subclass(cls, codes.shape)
        made.codes = codes
        return made

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        return cls(args[0].codes)


class Quantised(Opaque):
    def __tensor_flatten__(self):
        return ["codes"], None


def with_momentum_in(kind):
    class Momentum(torch.optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                momentum = self.state[p].setdefault("momentum", kind(torch.zeros_like(p))).codes
                p.data -= 0.01 * momentum.lerp_(p.grad, 0.1)

    return lambda parameters: Momentum(parameters, 0.01)


def eight_bit(parameters):
    return pytest.importorskip("bitsandbytes").optim.AdamW8bit(parameters)


@needs_torch_2
@pytest.mark.parametrize("new_optimizer", [Lookahead, with_momentum_in(Quantised), eight_bit])
def test_after_a_snapshot_is_restored_the_same_batches_give_the_same_weights(new_optimizer):
    model, found = new_model(), []
    optimizer = new_optimizer(list(model.parameters()))
    clipping = attach(ROLLBACK, model, optimizer)
    train(model, optimizer, clipping, 3)
    snapshot = clipping.snapshot()
    for _ in range(2):
        torch.manual_seed(1)
        train(model, optimizer, clipping, 3)
        found.append(copy.deepcopy(model.state_dict()))
        clipping.restore(snapshot)
    torch.testing.assert_close(*found, rtol=0, atol=0)


@needs_torch_2
def test_state_that_cannot_be_copied_is_refused_by_name():
    model = new_model()
    optimizer = with_momentum_in(Opaque)(list(model.parameters()))
    with pytest.raises(ConfigurationError, match=r"rollback.*Opaque.*Use 'stop'"):
        train(model, optimizer, attach(ROLLBACK, model, optimizer), 1)


def test_an_undone_roll_back_returns_to_the_very_weights_that_it_left():
    model = new_model()
    optimizer, stepped = torch.optim.Adam(model.parameters(), 0.003), {}
    stock = optimizer.step

    def step():
        stock()
        stepped[len(stepped) + 1] = model[0].weight.clone()

    optimizer.step = step
    clipping = attach(ROLLBACK, model, optimizer)
    train(model, optimizer, clipping, 200)
    moves = []
    while len(moves) < 2 and len(stepped) < 230:
        train(model, optimizer, clipping, 1, offset=3)
        if clipping.last_result.rollback:
            moves.append(clipping.last_result.rollback)
            assert torch.equal(model[0].weight, stepped[moves[-1].to_step])
    assert moves[0].steps_lost == -moves[1].steps_lost > 0


def test_a_run_that_is_resumed_in_a_blow_up_does_not_take_the_ruin_as_healthy(tmp_path):
    first = plan(ROLLBACK, FAULTS["rate"], tmp_path, save_at=FAULT + 3)
    clean = loss_of(adapters.plain(plan(None, data(), tmp_path / "clean")))
    assert loss_of(adapters.plain(first)) < clean + 0.02
    with pytest.raises(DivergenceError, match="no healthy state to go back to") as stopped:
        adapters.plain(replace(first, resume=True))
    assert abs(stopped.value.step - FAULT) < 4 and column(tmp_path, "step")[-1] < FAULT + 70
