"""Training loops that are written in unusual ways. Each gives the right weights, or an error."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from allennlp_clip import ConfigurationError
from tests.support.tensors import (
    EVERY_TYPE,
    NORM,
    VALUE,
    build,
    named,
    needs_torch_2,
    parameter,
    real_scaler,
)


class Wrapper:
    """Steps what it wraps through the scaler, as Accelerate and Fabric do."""

    def __init__(self, optimizer, scaler):
        self.optimizer, self.scaler, self.param_groups = optimizer, scaler, optimizer.param_groups

    def step(self):
        self.optimizer.step()


def start(count=1):
    parameters = [torch.nn.Parameter(torch.zeros(2)) for _ in range(count)]
    return parameters, [torch.optim.SGD([p], 1) for p in parameters], real_scaler(init_scale=1024.0)


def backward(scaler, p, gradient):
    scaler.scale((p * torch.tensor(gradient)).sum()).backward()


STEPS = st.fixed_dictionaries(
    {
        "gradients": st.lists(
            st.sampled_from([[3.0, 4], [0.3, -0.1], [math.inf, 1]]), min_size=1, max_size=2
        ),
        "set_to_none": st.booleans(),
        "unscale": st.sampled_from([None, "inner", "outer"]),
        "clips": st.sampled_from([1, 1, 1, 1, 2]),
        "ending": st.sampled_from(["step update"] * 4 + ["update", "", "step", "backward clip"]),
        "new_clipper": st.booleans(),
        "stepped": st.sampled_from(["inner", "outer"]),
    }
)


@settings(max_examples=400)
@given(st.lists(STEPS, min_size=1, max_size=5))
def test_any_order_of_calls_gives_the_right_weights_or_a_clear_error(plan):
    (p,), (inner,), scaler = start()
    optimizers = {"inner": inner, "outer": Wrapper(inner, scaler)}
    clipper, expected, is_orderly = build(NORM), np.zeros(2), True
    try:
        for step in plan:
            inner.zero_grad(set_to_none=step["set_to_none"])
            for gradient in step["gradients"]:
                backward(scaler, p, gradient)
            if step["unscale"]:
                scaler.unscale_(optimizers[step["unscale"]])
            clipper = build(NORM) if step["new_clipper"] else clipper
            total = np.sum(step["gradients"], axis=0)
            result = clipper([p], optimizers["outer"], scaler)
            assert result.norm == approx(np.linalg.norm(total), rel=1e-6)
            is_orderly = step["clips"] == 1 and step["ending"] != "backward clip"
            if step["ending"] == "backward clip":
                backward(scaler, p, [1.0, 1])
            if not is_orderly:
                clipper([p], optimizers["outer"], scaler)
                pytest.fail("A second call in one step went unnoticed.")
            if "step" in step["ending"]:
                scaler.step(optimizers[step["stepped"]])
                if np.isfinite(total).all():
                    expected -= total / max(1, np.linalg.norm(total))
            is_orderly = "update" in step["ending"]
            if is_orderly:
                scaler.update()
    except RuntimeError as error:
        assert not is_orderly and ("update()" in str(error) or "step()" in str(error))
    assert p.tolist() == approx(expected.tolist(), abs=1e-5)


def test_a_wrapper_that_only_the_scaler_gets_is_noticed():
    (p,), (inner,), scaler = start()
    with pytest.raises(RuntimeError, match="another optimizer"):
        for _ in range(2):
            backward(scaler, p, [3.0, 4])
            build(NORM)([p], inner, scaler)
            scaler.step(Wrapper(inner, scaler))
            scaler.update()


def test_two_clippers_may_take_turns_on_one_step():
    (p,), (optimizer,), scaler = start()
    backward(scaler, p, [3.0, 12])
    clippers = build({**VALUE, "clip_value": 4}), build(NORM)
    assert [clipper([p], optimizer, scaler).norm for clipper in clippers] == approx([153**0.5, 5])
    scaler.step(optimizer)
    assert p.tolist() == approx([-0.6, -0.8])


@pytest.mark.parametrize("unscaled", [0, 1, 2])
@pytest.mark.parametrize("last", [4.0, math.inf])
def test_one_norm_over_two_optimizers_that_share_a_scaler(unscaled, last):
    (a, b), optimizers, scaler = start(2)
    backward(scaler, a, [3.0, 0])
    backward(scaler, b, [0, last])
    for optimizer in optimizers[:unscaled]:
        scaler.unscale_(optimizer)
    build(NORM)([a, b], optimizers, scaler)
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    expected = [-0.6, 0, 0, -0.8, 1024] if last == 4 else [0, 0, 0, 0, 512]
    assert [*a.tolist(), *b.tolist(), scaler.get_scale()] == approx(expected)


def test_gradient_tensors_that_are_refilled_in_place_train_on_after_an_overflow():
    (p,), (optimizer,), scaler = start()
    p.grad = static = torch.zeros(2)
    clipper = build(NORM)
    for gradient in ([math.inf, 0], [3.0, 4], [3.0, 4]):
        static.copy_(scaler.scale(torch.tensor(gradient)))
        clipper([p], optimizer, scaler)
        scaler.step(optimizer)
        scaler.update()
    assert p.tolist() == approx([-1.2, -1.6])


def test_gradients_that_never_come_back_after_a_skip_are_an_error():
    p, clipper = parameter([math.nan]), build(NORM)
    clipper([p])
    clipper([p])
    with pytest.raises(RuntimeError, match=r"CUDA graph.*assign them"):
        clipper([p])


def test_no_gradient_on_step_after_step(caplog):
    p, clipper = torch.nn.Parameter(torch.ones(1)), build(NORM)
    for _ in range(20):
        clipper([p])
    assert caplog.text.count("ZeRO") == 1
    p.ds_id = 0
    with pytest.raises(ConfigurationError, match="ZeRO"):
        clipper([p])


@pytest.mark.slow
@pytest.mark.parametrize("loop_leaves_it_out", [False, True])
def test_a_skip_is_as_if_the_batch_had_not_been_for_adan(loop_leaves_it_out):
    timm = pytest.importorskip("timm.optim")

    def train(gradients):
        p, clipper = parameter([0.0, 0]), build(NORM)
        optimizer = timm.Adan([p], 0.1)
        for gradient in gradients:
            p.grad = torch.tensor(gradient)
            if not (clipper([p], optimizer).skipped and loop_leaves_it_out):
                optimizer.step()
        return p.tolist(), optimizer.param_groups[0]["step"]

    assert train([[3.0, 4], [math.nan, 0], [1.0, 2]]) == train([[3.0, 4], [1.0, 2]])


@pytest.mark.parametrize("loss", [math.nan, torch.tensor(math.inf)])
def test_a_non_finite_loss_skips_a_finite_gradient_and_leaves_the_scale(loss):
    (p,), (optimizer,), scaler = start()
    backward(scaler, p, [3.0, 4])
    assert build(NORM)([p], optimizer, scaler, loss=loss).reason == "nonfinite_loss"
    scaler.step(optimizer)
    scaler.update()
    assert (p.tolist(), scaler.get_scale()) == ([0, 0], 1024)


@pytest.mark.parametrize("block", EVERY_TYPE.values(), ids=EVERY_TYPE)
def test_every_rule_is_the_same_under_a_scaler_and_under_a_loss_scale(block):
    found = []
    for way in ("none", "scaler", "kept"):
        (p,), (optimizer,), scaler = start()
        clipper, p.data = build(block), torch.tensor([50.0, 1])
        for gradient in ([0.3, 0.4], [3.0, 0.5]):
            p.grad = (
                scaler.scale(torch.tensor(gradient)) if way != "none" else torch.tensor(gradient)
            )
            result = clipper(
                named(p),
                optimizer,
                scaler if way == "scaler" else None,
                loss_scale=1024 if way == "kept" else 1,
            )
            scaler._per_optimizer_states.clear()
        found.append([result.norm, *(p.grad / (1024 if way == "kept" else 1)).tolist()])
    assert found[1] == approx(found[0]) and found[2] == approx(found[0])


def test_a_gradient_is_clamped_in_its_own_precision():
    p = parameter([0.3005, 8])
    p.data = p.data.bfloat16()
    build({**VALUE, "clip_value": 0.3})([p])
    assert torch.equal(p.grad, torch.tensor([0.3, 0.3]))


class Marked(torch.Tensor):
    pass


class Boxed(torch.Tensor):
    """A subclass without memory of its own."""

    @staticmethod
    def __new__(cls, inner):
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        made.inner = inner
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        from torch.utils._pytree import tree_map

        plain = tree_map(lambda x: x.inner if isinstance(x, Boxed) else x, (args, kwargs or {}))
        result = function(*plain[0], **plain[1])
        return tree_map(lambda x: Boxed(x) if isinstance(x, torch.Tensor) else x, result)


@pytest.mark.parametrize(
    "block, expected",
    [(NORM, [0.6, 0.8]), (VALUE, [1, 1]), ({"type": "agc", "clip_factor": 2**-0.5}, [0.6, 0.8])],
)
@pytest.mark.parametrize("box", [lambda t: t.as_subclass(Marked), torch.nn.Parameter, Boxed])
def test_a_gradient_that_is_a_tensor_subclass(box, block, expected):
    p, values = parameter([0.0, 0]), torch.tensor([3.0, 4])
    p.grad = box(values)
    assert build(block)([p]).norm == approx(5)
    assert values.tolist() == approx(expected)


@needs_torch_2
def test_a_call_inside_a_compiled_step():
    (p,), (optimizer,), _ = start()
    clipper = build({"type": "autoclip"})

    @torch.compile(backend="eager")
    def step(gradient):
        optimizer.zero_grad()
        (p * gradient).sum().backward()
        result = clipper([p], optimizer)
        optimizer.step()
        return result.threshold

    assert [step(torch.tensor([norm, 0])) for norm in (1.0, 11.0)] == approx([1, 2])
    assert p.tolist() == approx([-3, 0])


def test_master_copies_without_gradients_are_an_error():
    half = parameter([3.0, 4], torch.float16)
    with pytest.raises(RuntimeError, match="Copy the gradients"):
        build(NORM)([half], torch.optim.SGD([half.detach().float().requires_grad_()], 1))
