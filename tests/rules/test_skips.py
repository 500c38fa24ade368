import math

import pytest

from allennlp_clip import NonFiniteGradientError
from tests.support.tensors import NORM, build, feed, parameter


def test_the_error_policy_names_the_step_and_the_parameter():
    with pytest.raises(NonFiniteGradientError, match=r"Step 2.*p0\.weight.*on_nonfinite"):
        feed(build(NORM, on_nonfinite="error"), [1, math.nan])


def test_one_skip_more_than_the_limit_is_an_error_even_across_a_resume():
    first, second = build(NORM, max_consecutive_skips=2), build(NORM, max_consecutive_skips=2)
    feed(first, [math.nan, math.nan, 1, math.nan, math.nan])
    second.load_state_dict(first.state_dict())
    with pytest.raises(NonFiniteGradientError, match=r"Step 6.*max_consecutive_skips is 2"):
        feed(second, [math.inf])


def test_warnings_do_not_flood_the_log(caplog):
    feed(build(NORM), [math.nan, 1] * 500)
    assert [record.args[2] for record in caplog.records] == [1, 2, 3, 10, 100]


def test_escape_codes_in_a_name_are_shown_as_text(caplog):
    name = "red\x1b[31m\x07"
    build({"type": "monitor"})([(name, parameter([math.nan]))])
    with pytest.raises(NonFiniteGradientError) as raised:
        build({"type": "monitor", "on_nonfinite": "error"})([(name, parameter([math.nan]))])
    for message in (*caplog.messages, str(raised.value)):
        assert message.isprintable() and r"red\x1b[31m" in message
