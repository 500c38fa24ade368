"""Measuring the update, and lowering the rate, under awkward weights and optimizers."""

import copy
import math
import re
import weakref

import numpy as np
import pytest
import torch
from pytest import approx

from allennlp_clip import ConfigurationError, Decision, GradientClipper, Pipeline, attach
from tests.callbacks.test_wrappers import Noam, start, train
from tests.gradients.test_sharded import fsdp1, fsdp2, new_model
from tests.support.cuda import gpus, syncs
from tests.support.pretend import counting_kernels
from tests.support.processes import assert_same_on_all_ranks, on_ranks
from tests.support.tensors import build, needs_torch_2

CEILING = {"type": "monitor", "max_learning_rate": 0.1}


def true_ratio(before, after):
    pairs = [(a.detach().double(), b.detach().double()) for a, b in zip(before, after)]
    moves = [(a - b).square().sum() / a.square().mean().clamp(min=0.05**2) for a, b in pairs]
    return math.sqrt(sum(moves) / sum(a.numel() for a, _ in pairs))


def optimizer_named(name):
    module = torch.optim if hasattr(torch.optim, name) else pytest.importorskip("timm.optim")
    return getattr(module, name)


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=needs_torch_2)]
)
@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "Adafactor", "Muon", "Lion"])
def test_the_sample_gives_the_true_ratio(name, dtype):
    torch.manual_seed(0)
    tensors = [torch.randn(300, 200) / 5, torch.zeros(256, 8), torch.randn(64, 500).T]
    weights = [torch.nn.Parameter(each.to(dtype)) for each in tensors]
    optimizer = optimizer_named(name)(weights, lr=0.01)
    clipping = attach("monitor", weights, optimizer)
    for _ in range(3):
        for each in weights:
            each.grad = torch.randn_like(each)
        before, state = copy.deepcopy(weights), torch.get_rng_state()
        optimizer.step()
        assert clipping.last_result.update_ratio == approx(true_ratio(before, weights), rel=0.15)
        assert torch.equal(state, torch.get_rng_state())
    assert clipping.take_metrics()["gradient_clipping/update_ratio"] > 0


def test_a_sparse_embedding():
    torch.manual_seed(0)
    embedding = torch.nn.Embedding(5000, 64, sparse=True)
    optimizer = torch.optim.SparseAdam(list(embedding.parameters()), 0.1)
    clipping, before = attach("auto", embedding, optimizer), embedding.weight.clone()
    embedding(torch.randint(5000, (300,))).sum().backward()
    optimizer.step()
    expected = true_ratio([before], [embedding.weight])
    assert clipping.last_result.update_ratio == approx(expected, rel=0.2)


@needs_torch_2
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@gpus()
def test_tensors_of_mixed_kinds_beside_empty_ones(device):
    torch.manual_seed(0)
    tensors = [torch.ones(0), torch.randn(9, 20).T, torch.ones(0), torch.randn(200).bfloat16()]
    tensors += [torch.tensor(2.0, dtype=torch.float64), torch.ones(0)]
    weights = [torch.nn.Parameter(tensor.to(device)) for tensor in tensors]
    optimizer, pipeline, expected = torch.optim.SGD(weights, 0.1), Pipeline("monitor"), []
    for _ in range(2):
        for each in weights:
            each.grad = torch.randn_like(each)
        before = [each.detach().clone() for each in weights]
        pipeline.before_step(weights, optimizer)
        optimizer.step()
        found = pipeline.after_step().update_ratio
        expected.append(true_ratio(*([p for p in own if p.numel()] for own in (before, weights))))
    assert found == approx(expected[device == "cpu"], rel=1e-5)  # A device's is one step old.


@needs_torch_2
@gpus()
def test_on_a_device_it_adds_no_read_and_no_operation_for_each_tensor():
    counts = []
    for size in (20, 200):
        weights = [torch.nn.Parameter(torch.ones(4, device="cuda")) for _ in range(size)]
        optimizer, pipeline, ratios = torch.optim.Adam(weights), Pipeline("auto"), []
        for step in (1, 2, 3, 4):
            for each in weights:
                each.grad = torch.ones_like(each)
            with syncs() as reads, counting_kernels() as kernels:
                pipeline.before_step(weights, optimizer)
                torch._foreach_add_([each.data for each in weights], step / 1000)
                ratios.append(pipeline.after_step().update_ratio)
        launched = (n for k, n in kernels.calls.items() if not re.search("detach|as_strided", k))
        counts.append((len(reads), sum(launched)))
        assert ratios[-1] == approx(0.003, rel=0.01)  # It is one step old.
    assert counts[0] == counts[1] and counts[0][0] == 1


@needs_torch_2
def test_a_rate_that_is_a_tensor_is_lowered_and_put_back_in_place():
    (model, _), rate = start(), torch.tensor(0.7)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    attach(CEILING, model, optimizer)
    train(model, optimizer, 2)
    assert model.weight.tolist() == approx([-0.6, -0.8])
    assert optimizer.param_groups[0]["lr"] is rate and torch.equal(rate, torch.tensor(0.7))


@needs_torch_2
@pytest.mark.parametrize("block", ["auto", CEILING, {"type": "auto", "on_divergence": "rollback"}])
@gpus()
def test_rates_that_are_tensors_cost_one_read_a_step(block):
    class Idle(torch.optim.Optimizer):
        def step(self):
            pass

    def reads_and_rate(number):
        weights = [torch.nn.Parameter(torch.ones(4, device="cuda")) for _ in range(6)]
        optimizer = Idle([{"params": [each], "lr": number(0.25)} for each in weights], {})
        clipping = attach(block, weights, optimizer)
        for _ in range(3):
            optimizer.param_groups[4]["lr"] *= 2
            for each in weights:
                each.grad = torch.ones_like(each)
            with syncs() as reads:
                optimizer.step()
        return len(reads), clipping.last_result.learning_rate_factor

    plain, factor = reads_and_rate(float)
    found = reads_and_rate(lambda rate: torch.tensor(rate, device="cuda"))
    assert found == (plain + 1, factor) and factor == (0.05 if block is CEILING else 1)


def test_a_wrapper_that_sets_the_rate_as_it_steps():
    model, optimizer = start(Noam)
    attach(CEILING, model, optimizer)
    train(model, optimizer, 2)
    assert model.weight.tolist() == approx([-0.45, -0.6]) and optimizer.param_groups[0]["lr"] == 0.5


def test_groups_keep_their_proportions_and_a_closure_sees_the_rate_asked_for():
    def closure():
        seen.append(optimizer.param_groups[0]["lr"])
        fast.grad, slow.grad = torch.ones(1), torch.ones(1)

    fast, slow, seen = torch.nn.Parameter(torch.zeros(1)), torch.nn.Parameter(torch.zeros(1)), []
    optimizer = torch.optim.SGD([{"params": [fast]}, {"params": [slow], "lr": 0.5}], 2)
    attach(CEILING, [fast, slow], optimizer)
    optimizer.step(closure)
    assert [fast.item(), slow.item(), *seen] == approx([-0.1, -0.025, 2])


def test_an_error_in_the_step_leaves_the_rate_as_it_was():
    class Failing(torch.optim.SGD):
        def step(self):
            raise MemoryError

    model, optimizer = start(Failing)
    attach(CEILING, model, optimizer)
    with pytest.raises(MemoryError):
        train(model, optimizer)
    assert optimizer.param_groups[0]["lr"] == 1


@pytest.mark.parametrize("rate", [None, 1.0], ids=["no rate", "its own"])
def test_a_rate_that_cannot_be_lowered_is_named_once(caplog, rate):
    class Wilful(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["lr"] = rate

    model, optimizer = start(Wilful)
    optimizer.step()
    attach(CEILING, model, optimizer)
    train(model, optimizer, 5)
    (message,) = caplog.messages
    assert "cannot lower the rate" in message


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_a_max_update_that_is_given_holds_from_the_first_step(name):
    torch.manual_seed(0)
    model = new_model()
    optimizer = optimizer_named(name)(model.parameters(), lr=0.1)
    attach({"type": "auto", "max_update": 0.002}, model, optimizer)
    ratios = []
    for _ in range(20):
        optimizer.zero_grad()
        (model(torch.ones(5)) - 3).square().sum().backward()
        before = copy.deepcopy(model)
        optimizer.step()
        ratios.append(true_ratio(before.parameters(), model.parameters()))
    assert 0.0012 < min(ratios) <= max(ratios) < 0.0025


@pytest.mark.parametrize("loss", [None, -5.0, 0.0, 1e-9, 1e6])
def test_an_odd_loss_does_not_hold_a_healthy_run(loss):
    torch.manual_seed(0)
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.005)
    clipping = attach("auto", model, optimizer)
    for _ in range(30):
        optimizer.zero_grad()
        (model(torch.randn(8, 5)) - 1).square().mean().backward()
        clipping.observe(loss)
        optimizer.step()
        assert clipping.last_result.learning_rate_factor == 1


class Halving(GradientClipper):
    def clip(self, gradients):
        return Decision(learning_rate_factor=0.5)


@pytest.mark.parametrize(
    "block, key",
    [
        (CEILING, "max_learning_rate"),
        ({"type": "chain", "clippers": [{"type": "auto", "max_update": 0.01}]}, "max_update"),
        (Halving(), "learning_rate_factor"),
    ],
)
def test_a_caller_that_never_ends_a_step_refuses_the_key(block, key):
    model, optimizer = start()
    model().backward()
    for call in (GradientClipper.from_config(block), Pipeline(block).clip):
        with pytest.raises(ConfigurationError, match=f"{key}.*attach"):
            call(model, optimizer)


@pytest.mark.parametrize("key", ["max_update", "max_learning_rate"])
@pytest.mark.parametrize("value", [0, -1, "high", True, math.nan])
def test_bad_values(key, value):
    with pytest.raises(ConfigurationError, match=key):
        build({"type": "auto", key: value})


def sharded(rank):
    def ratios(model):
        optimizer, found = torch.optim.Adam(model.parameters(), 5.0), []
        clipping = attach("auto", model, optimizer)
        for _ in range(30):
            optimizer.zero_grad()
            loss = (model(torch.ones(2, 5)) - 9).square().sum()
            loss.backward()
            clipping.observe(loss)
            optimizer.step()
            found.append(
                (clipping.last_result.update_ratio, clipping.last_result.learning_rate_factor)
            )
        return torch.tensor(found)

    expected = ratios(torch.nn.parallel.DistributedDataParallel(new_model()))
    for model in (fsdp2(new_model()), fsdp1(new_model(), use_orig_params=True)):
        found = ratios(model)
        assert_same_on_all_ranks(found.tolist())
        assert torch.allclose(found, expected, rtol=1e-3)
        assert found[11:, 1].max() < 0.2


@pytest.mark.slow
@needs_torch_2
def test_shards_agree_with_replicas(tmp_path):
    on_ranks(sharded, tmp_path)


class Sloping(GradientClipper):
    def clip(self, gradients):
        gradients.split(lambda name: name)["dense"].scale(0.5)
        self.state["slope"] = gradients.slope_along_weights()
        return Decision()


def test_the_slope_along_the_weights_is_that_of_float64():
    torch.manual_seed(0)
    tensors = {
        "dense": torch.randn(5, 3).T,
        "half": torch.randn(7).bfloat16(),
        "complex": torch.randn(4, dtype=torch.complex64),
        "sparse": torch.randn(6, 2),
    }
    weights = {name: torch.nn.Parameter(each) for name, each in tensors.items()}
    for each in weights.values():
        each.grad = torch.randn_like(each)
    weights["sparse"].grad = torch.sparse_coo_tensor([[1, 4, 1]], torch.randn(3, 2), (6, 2))
    expected = sum(
        (p.grad.to_dense().cdouble().conj() * p).real.sum().item() / (8 if name == "dense" else 4)
        for name, p in weights.items()
    )
    rule = Sloping()
    rule({**weights, "unused": torch.nn.Parameter(torch.ones(2))}, loss_scale=4)
    assert rule.state["slope"] == approx(expected, rel=1e-5)


def test_the_memory_of_weights_that_are_cast_between_steps_is_freed():
    (model, optimizer), memory = start(), np.zeros(2, np.float32)
    model.weight.data, alive = torch.from_numpy(memory), weakref.ref(memory)
    clipping = attach("monitor", model, optimizer)
    train(model, optimizer, 2)
    del memory
    model.double()
    assert alive() is None
    train(model, optimizer)
    assert clipping.last_result.update_ratio == approx(0.5)
