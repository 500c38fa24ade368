from unittest import mock

import pytest
from pytest import approx

from allennlp_clip import ConfigurationError
from allennlp_clip.gradients.tensors import norms
from tests.support.tensors import NORM, build, parameter

GRADIENTS = {"a.x.weight": 3.0, "a.x.bias": 4.0, "a.y.weight": 12.0, "scale": 0.5}


def model(prefix=""):
    return [(prefix + name, parameter([value])) for name, value in GRADIENTS.items()]


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module._fsdp_wrapped_module."])
@pytest.mark.parametrize(
    "scope, parts, gradients",
    [
        ("module", {"a": 13, "scale": 0.5}, [3 / 13, 4 / 13, 12 / 13, 0.5]),
        ("layer", {"a.x": 5, "a.y": 12, "(root)": 0.5}, [0.6, 0.8, 1, 0.5]),
        ("parameter", GRADIENTS, [1, 1, 1, 0.5]),
    ],
)
def test_each_part_is_clipped_alone_from_one_read(scope, parts, gradients, prefix):
    pairs = model(prefix)
    with mock.patch.object(norms, "Reading", wraps=norms.Reading) as measure:
        result = build(NORM, scope=scope)(pairs)
    assert measure.call_count == 1
    assert (result.norm, result.threshold) == (approx(169.25**0.5), None)
    assert {name: part.norm for name, part in result.parts.items()} == approx(parts)
    assert [p.grad.item() for _, p in pairs] == approx(gradients)


@pytest.mark.parametrize("idle", [None, 0.0])
@pytest.mark.parametrize(
    "block", [{"type": "autoclip"}, {"type": "zclip", "warmup_steps": 2, "max_norm": None}]
)
def test_a_part_that_starts_late_or_pauses_gets_the_history_of_its_own_steps(block, idle):
    scoped, alone = build(block, scope="parameter"), build(block)
    for value in [idle] * 30 + [2.0, 3.0, idle, idle, 50.0]:
        pairs = model()
        pairs[-1][1].grad = None if value is None else parameter([value]).grad
        part = scoped(pairs).parts["scale"]
        if value:
            assert part.threshold == alone([parameter([value])]).threshold
    assert part.clipped and part.threshold > 2


def test_state_moves_between_wrapped_and_bare_models():
    wrapped, bare = (build({"type": "autoclip", "scope": "layer"}) for _ in range(2))
    wrapped(model("module."))
    bare.load_state_dict(wrapped.state_dict())
    pairs = model()
    pairs[2][1].grad.fill_(22)
    assert bare(pairs).parts["a.y"].threshold == approx(13)


def test_two_parameters_with_one_name_stay_apart():
    result = build(NORM, scope="parameter")([("w", parameter([3.0])), ("w", parameter([4.0]))])
    assert [part.norm for part in result.parts.values()] == [3, 4]


@pytest.mark.parametrize("scope", ["module", "layer"])
def test_a_scope_that_needs_names_refuses_bare_parameters(scope):
    with pytest.raises(ConfigurationError, match="named_parameters"):
        build(NORM, scope=scope)([parameter([1.0])])


@pytest.mark.parametrize(
    "names, parts",
    [
        (
            ["module.enc.weight", "module.head.weight", "temperature"],
            ["enc", "head", "temperature"],
        ),
        (["module.enc.weight", "head.weight"], ["module", "head"]),
    ],
)
def test_ddps_prefix_is_told_from_a_part_named_module(names, parts):
    assert (
        list(build(NORM, scope="module")([(name, parameter([1.0])) for name in names]).parts)
        == parts
    )
