"""A bad block is refused with its key, its value and what is allowed."""

import math

import pytest

from allennlp_clip import ConfigurationError, GradientClipper, NormClipper
from allennlp_clip.checks import show
from allennlp_clip.registry import Params
from tests.support.tensors import EVERY_TYPE, NORM, build

NOT_POSITIVE = [0, -1, math.nan, math.inf, 10**400, "1", True, [1]]
BAD_VALUES = [
    ("norm", "max_norm", [*NOT_POSITIVE, None], "greater than 0"),
    ("value", "clip_value", [*NOT_POSITIVE, None], "greater than 0"),
    ("norm", "norm_type", [0, 0.5, -math.inf, "two", True, None], "at least 1"),
    ("norm", "scope", ["modules", None, 1], '"layer"'),
    ("monitor", "on_nonfinite", ["ignore", None, False], '"skip"'),
    ("monitor", "max_consecutive_skips", [-1, 1.5, True, None], "at least 0"),
    ("autoclip", "percentile", [-1, 101, math.nan, "10", True], "0 to 100"),
    ("autoclip", "history_size", [0, -5, 2.5, True], "at least 1"),
    ("autoclip", "warmup_steps", [-1, 0.5], "at least 0"),
    ("autoclip", "min_norm", [-1, math.inf], "at least 0"),
    ("zclip", "alpha", [0, 1, 97], "between 0 and 1"),
    ("zclip", "z_threshold", NOT_POSITIVE, "greater than 0"),
    ("zclip", "warmup_steps", [0, -1], "at least 1"),
    ("zclip", "max_norm", NOT_POSITIVE, "or null"),
    ("agc", "clip_factor", NOT_POSITIVE, "greater than 0"),
    ("agc", "eps", NOT_POSITIVE, "greater than 0"),
    ("zclip", "as_published", [1, "true", None], "true or false"),
    ("adagc", "relative_threshold", NOT_POSITIVE, "greater than 0"),
    ("adagc", "beta", [0, 1, 99], "between 0 and 1"),
    ("adagc", "warmup_steps", [-1, 0.5], "at least 0"),
    ("skip_spikes", "factor", [1, 0.5, math.inf, "10"], "greater than 1"),
    ("skip_spikes", "history_size", [0, None], "at least 1"),
    ("schedule", "phases", [[], None, NORM], "at least one"),
    ("auto", "log_examples", [0, "no"], "true or false"),
    ("auto", "log_activations_every", [0, 1.5], "at least 1"),
    ("auto", "max_attention_logit", [0, -1, "100"], "greater than 0"),
    ("auto", "log_parts_every", [0, 1.5], "at least 1"),
    ("norm", "max_norm", [0, None, math.inf, "inf"], "{type: 'monitor'}"),
    ("value", "clip_value", [0, None, math.inf], "{type: 'monitor'}"),
    ("chain", "clippers", [[], None, NORM], "at least one"),
    ("groups", "groups", [[], {"a": NORM}], "at least one"),
]


@pytest.mark.parametrize(
    "name, key, value, allowed",
    [(name, key, value, allowed) for name, key, values, allowed in BAD_VALUES for value in values],
)
def test_bad_values(name, key, value, allowed):
    with pytest.raises(ConfigurationError) as caught:
        build(EVERY_TYPE[name], **{key: value})
    assert f"'{key}' is {show(value)}" in str(caught.value)
    assert allowed in str(caught.value)


@pytest.mark.parametrize(
    "block, message",
    [
        ({}, "'type' is missing.*autoclip"),
        (True, "the block is true"),
        ([NORM], "must be an object"),
        ({"type": "autoclipp"}, "autoclipp.*zclip.*Did you mean 'autoclip'"),
        ({"type": 3}, "'type' is 3"),
        ({"type": "json.JSONDecoder"}, "name of a GradientClipper"),
        ({"type": "norm"}, "'max_norm' is missing.*greater than 0"),
        ("value", "'clip_value' is missing"),
        ({"type": "autoclip", "percentile": 0.1}, r"did you mean 10\?"),
        ({"type": "autoclip", "percentil": 5}, "'percentil' .set to 5.*Did you mean 'percentile'"),
        ({"type": "value", "clip_value": 1, "scope": "layer"}, "'scope'.*not a key of 'value'"),
        ({"type": "no.such.Rule"}, "can be imported"),
        ({"type": "auto", "max_norm": 1}, "not a key of 'auto'"),
        ({"type": "schedule", "phases": [[5, NORM]]}, r"'phases\[0\]\[0\]' is 5.*monitor"),
        ({"type": "schedule", "phases": [[1, NORM], [1, NORM]]}, "at least 2"),
        ({"type": "schedule", "phases": [[1, NORM], [9, NORM], [4, NORM]]}, "at least 10"),
        ({"type": "schedule", "phases": [NORM]}, "a pair of the form"),
        ({"type": "monitor", "kwargs": {}}, "not a key"),
        ({"type": "chain", "clippers": [NORM, {"type": "norm"}]}, r"clippers\[1\]: 'max_norm'"),
        ({"type": "chain", "clippers": [None]}, "the block is null"),
        ({"type": "chain", "clippers": [{**NORM, "on_nonfinite": "skip"}]}, "outermost"),
        ({"type": "groups", "groups": [[["("], NORM]]}, r"regex '\(' is invalid"),
        ({"type": "groups", "groups": [[[3], NORM]]}, "regex 3 is invalid"),
        ({"type": "groups", "groups": [["encoder", NORM]]}, "a pair of the form"),
        ({"type": "groups", "groups": [[["a"], NORM, NORM]]}, "a pair of the form"),
        ({"type": "groups", "groups": [[["a"], NORM]], "default": {}}, "default: 'type'"),
    ],
)
def test_bad_blocks(block, message):
    with pytest.raises(ConfigurationError, match=f"^gradient_clipper: .*{message}") as first:
        GradientClipper.from_config(block)
    with pytest.raises(ConfigurationError) as second:
        GradientClipper.from_params(Params(block) if isinstance(block, dict) else block)
    assert str(first.value) == str(second.value)


def test_constructors_check_as_blocks_do():
    with pytest.raises(ConfigurationError, match="max_norm"):
        NormClipper(0)
    with pytest.raises(TypeError, match="scop"):
        NormClipper(1, scop="layer")
    assert NormClipper.from_params(Params({"max_norm": 2})).max_norm == 2
