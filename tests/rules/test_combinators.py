import logging

import pytest
import torch
from pytest import approx

from allennlp_clip import (
    AutoClipper,
    ChainClipper,
    ConfigurationError,
    GradientClipper,
    GroupsClipper,
    NormClipper,
    ValueClipper,
)
from tests.support.tensors import NORM, VALUE, build, feed, named, parameter


def chain(*blocks):
    return {"type": "chain", "clippers": list(blocks)}


def groups(*pairs, **more):
    return {"type": "groups", "groups": [[[regex], block] for regex, block in pairs], **more}


@pytest.mark.parametrize(
    "blocks, expected",
    [
        ([{**VALUE, "clip_value": 4}, NORM], [0.6, 0.8]),
        ([{**NORM, "max_norm": 4}, VALUE], [12 / 153**0.5, 1]),
        ([{**NORM, "max_norm": 6, "norm_type": "inf"}, {**NORM, "norm_type": 1}], [0.2, 0.8]),
        ([{"type": "agc", "clip_factor": 4}, NORM], [0.6, 0.8]),
    ],
)
def test_each_link_sees_the_result_of_the_one_before(blocks, expected):
    parameters = [parameter([3.0]), parameter([12.0])]
    result = build(chain(*blocks))(parameters)
    assert [p.grad.item() for p in parameters] == approx(expected)
    assert (result.norm, result.clipped, result.threshold) == (approx(153**0.5), True, None)


def test_a_chain_of_global_limits_reports_the_lowest():
    results = feed(build(chain({**NORM, "max_norm": 2}, {"type": "autoclip"})), [1, 50])
    assert results[-1].threshold == approx(1.1)
    assert results[-1].parts["clippers[1]"].norm == approx(2)


def test_the_first_matching_group_wins():
    parameters = [parameter([3.0, 4]) for _ in range(3)]
    result = build(groups(("p0", NORM), ("p[01]", VALUE)))(named(*parameters))
    assert torch.cat([p.grad for p in parameters]).tolist() == approx([0.6, 0.8, 1, 1, 3, 4])
    assert result.parts == {
        "groups[0]": (5, 1, True),
        "groups[1]": (5, 1, True),
        "default": (5, None, False),
    }


def test_a_group_that_others_shadow_is_reported(caplog):
    with caplog.at_level(logging.WARNING):
        build(groups(("p", NORM), ("p0", VALUE)))(named(parameter([1.0])))
    assert "groups[1] has no effect" in caplog.text


@pytest.mark.parametrize(
    "block",
    [
        groups(("nothing", NORM)),
        chain(groups(("nothing", NORM))),
        groups(("p0", groups(("p1", NORM)))),
    ],
)
def test_a_regex_that_matches_nothing_is_an_error_before_any_change(block):
    parameters = [parameter([3.0]), parameter([4.0])]
    with pytest.raises(ConfigurationError, match=r"matches no parameter.*p0\.weight"):
        build(block)(named(*parameters))
    assert [p.grad.item() for p in parameters] == [3, 4]


def test_a_regex_may_match_only_frozen_parameters():
    live, frozen = parameter([3.0]), parameter([4.0])
    clipper = build(groups(("p1", VALUE), default=NORM))
    assert clipper(named(live, frozen), optimizer=torch.optim.SGD([live], lr=1)).clipped
    assert (live.grad.item(), frozen.grad.item()) == (approx(1), 4)


def test_nesting_is_limited_to_eight():
    block = NORM
    for level in range(8):
        block = chain(block) if level % 2 else groups((".", block))
    assert feed(build(block), [5])[0].clipped
    with pytest.raises(ConfigurationError, match=r"9 deep.*8"):
        build(chain(block))
    for _ in range(1000):
        block = chain(block)
    with pytest.raises(ConfigurationError, match="8 levels"):
        GradientClipper.from_params(block)


def test_classes_compose_as_blocks_do():
    made = GroupsClipper([(["p0"], ChainClipper([ValueClipper(1), AutoClipper()]))], NormClipper(1))
    block = groups(("p0", chain(VALUE, {"type": "autoclip"})), default=NORM)
    assert repr(made) == repr(build(block)) == repr(build(made.to_params().as_dict(quiet=True)))


def test_one_object_cannot_be_two_links():
    shared = AutoClipper()
    with pytest.raises(ConfigurationError, match="twice"):
        ChainClipper([shared, ChainClipper([shared])])
