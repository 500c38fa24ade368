"""What a rule of one's own can see and do."""

import ast
import copy
import math
import pickle
import re
from collections import deque
from typing import Dict, List, Optional

import pytest
import torch
from pytest import approx

import allennlp_clip
from allennlp_clip import (
    AutoClipper,
    ChainClipper,
    ConfigurationError,
    Decision,
    GradientClipper,
    Needs,
    Pipeline,
    ThresholdClipper,
)
from tests.rules.test_saving import through_a_file
from tests.support.logs import ROOT
from tests.support.tensors import EVERY_TYPE, NORM, build, feed, named, needs_torch_2, parameter


class Rule(GradientClipper):
    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def clip(self, gradients):
        return self.function(self, gradients) or Decision()


class SavesItself(ThresholdClipper):
    """As a rule had to be written in the first release, with attribute names of its own."""

    def __init__(self):
        super().__init__()
        self.steps, self.seen = 0, deque()

    def threshold(self, norm, state):
        self.steps += 2
        self.seen.append(norm)
        return min(self.seen)

    def state_dict(self):
        return {**super().state_dict(), "state": list(self.seen), "mine": self.steps}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.seen, self.steps = deque(state_dict["state"]), state_dict["mine"]


@GradientClipper.register("test_typed")
class Typed(GradientClipper):
    def __init__(
        self,
        serialization_dir: str,
        inner: Optional[GradientClipper] = None,
        limits: Optional[Dict[str, List[float]]] = None,
    ):
        super().__init__()
        self.folder, self.inner, self.limits = serialization_dir, inner, limits


def test_a_rule_sees_the_step_the_loss_the_weights_and_the_optimizer():
    seen = []

    def look(rule, gradients):
        groups = [
            (g.gradients.names, g.kind, g.learning_rate) for g in gradients.parameter_groups()
        ]
        units = gradients.unit_norms().tolist(), gradients.weight_unit_norms().tolist()
        seen.append((gradients.step, gradients.loss, gradients.weight_norm(), units, groups))

    clipper = ChainClipper([{**NORM, "max_norm": 6.5}, Rule(look)])
    for value in (math.nan, 12.0):
        a, b = parameter([[3.0], [4.0]]), parameter([value, 0])
        clipper(
            named(a, b),
            [torch.optim.SGD([a], 0.5), torch.optim.AdamW([b], 0.25)],
            loss=torch.tensor(1.5),
        )
    units = [1.5, 2, 6], [1, 1, approx(2**0.5)]
    groups = [(("p0.weight",), "sgd", 0.5), (("p1.weight",), "adaptive", 0.25)]
    assert seen == [(2, 1.5, approx(2), units, groups)]


@pytest.mark.parametrize(
    "make",
    [
        *(
            lambda block=block: build(block)
            for block in EVERY_TYPE.values()
            if block["type"] != "schedule"
        ),
        lambda: build({"type": "autoclip", "history_size": 3, "scope": "layer"}),
        SavesItself,
    ],
)
def test_a_skip_changes_no_other_rules_history(make):
    def skip_big(rule, gradients):
        rule.state["calls"] = rule.state.get("calls", 0) + 1
        return Decision(skipped=gradients.step in (1, 7))

    norms, skipper = [0.3, 0.5, 0.2, 0.6, 0.4] * 8, Rule(skip_big)
    results = feed(
        ChainClipper([make(), ChainClipper([skipper])]), [0.01, *norms[:5], 0.02, *norms[5:]]
    )
    expected = feed(ChainClipper([make(), ChainClipper(["monitor"])]), norms)
    assert [each.parts for each in results if not each.skipped] == [each.parts for each in expected]
    assert skipper.state == {"calls": 42}


def test_a_skip_by_a_rule_leaves_weights_and_optimizer_alone():
    p = parameter([3.0, 4])
    optimizer = torch.optim.Adam([p])
    result = ChainClipper([NORM, Rule(lambda *_: Decision(skipped=True))])([p], optimizer)
    optimizer.step()
    assert (result.skipped, result.clipped, result.norm) == (True, False, 5)
    assert (p.tolist(), p.grad, len(optimizer.state)) == ([1, 1], None, 0)


def test_state_comes_back_as_it_was():
    state = {
        1: (2, [3.5, None]),
        "$": math.inf,
        "t": torch.arange(6).view(2, 3).bfloat16(),
        "e": torch.zeros(0),
    }
    first, second = Rule(None), Rule(None)
    first.state.update(state)
    second.load_state_dict(through_a_file(first.state_dict())[0])
    assert repr(second.state) == repr(state)


def test_a_rule_that_saves_itself_still_does_inside_a_chain():
    first, second = ChainClipper([SavesItself()]), ChainClipper([SavesItself()])
    feed(first, [3, 2])
    second.load_state_dict(through_a_file(first.state_dict())[0])
    assert feed(second, [9])[0].threshold == 2 and second.completed_steps == 3


def test_split_asks_its_function_each_time_and_needs_names():
    chosen = ["p0"]

    def key(name):
        return name.startswith(chosen[0])

    clipper = Rule(lambda _, gradients: gradients.split(key)[True].scale(0))
    for expected in ([0, 4], [3, 0]):
        parameters = [parameter([3.0]), parameter([4.0])]
        clipper(named(*parameters))
        assert [p.grad.item() for p in parameters] == expected
        chosen[0] = "p1"
    with pytest.raises(ConfigurationError, match="named_parameters"):
        clipper([parameter([3.0])])


def test_a_rule_that_says_it_needs_names_is_refused_before_it_runs():
    class Needy(Rule):
        def get_needs(self):
            return Needs(names=True)

    with pytest.raises(ConfigurationError, match=r"clippers\[0\]: .*Needy.*named_parameters"):
        ChainClipper([Needy(None)])([parameter([3.0])])


def test_a_constructor_gets_extras_and_typed_arguments():
    block = {"type": "test_typed", "inner": "test_typed", "limits": {"a": [1, 2.5]}}
    chain = GradientClipper.from_params(
        {"type": "chain", "clippers": [block]}, serialization_dir="here"
    )
    (rule,) = chain.inner_rules().values()
    assert (rule.folder, rule.inner.folder, rule.limits) == ("here", "here", {"a": [1, 2.5]})
    with pytest.raises(ConfigurationError, match=r"'limits' is .*must be of type"):
        GradientClipper.from_config({**block, "limits": {"a": ["x"]}}, serialization_dir="here")


def keys(state):
    return {
        key: keys(value) if isinstance(value, dict) else type(value) for key, value in state.items()
    }


@pytest.mark.parametrize("block", [*EVERY_TYPE.values(), {"type": "autoclip", "scope": "layer"}])
def test_saved_state_has_the_same_keys_fresh_or_used_and_a_clipper_can_be_copied(block):
    used = build(block)
    feed(used, [1, 2, math.nan, 3, math.nan])
    assert keys(used.state_dict()) == keys(build(block).state_dict())
    copies = copy.deepcopy(used), pickle.loads(pickle.dumps(used))
    assert feed(copies[0], [9]) == feed(copies[1], [9]) == feed(used, [9])


@needs_torch_2
def test_a_distributed_checkpoint_keeps_the_history(tmp_path):
    import torch.distributed.checkpoint as dcp

    first, second = AutoClipper(), AutoClipper()
    feed(first, [1, 1.1, 0.9, 1, 1.2])
    dcp.save({"clipper": first.state_dict()}, checkpoint_id=tmp_path)
    state = {"clipper": second.state_dict()}
    dcp.load(state, checkpoint_id=tmp_path)
    second.load_state_dict(state["clipper"])
    assert feed(second, [100])[0].threshold == approx(0.95)


def through(pipeline, norms):
    p = parameter([0.0], torch.float64)
    pairs, optimizer = named(p), torch.optim.SGD([p], 1e-9)
    for norm in norms:
        p.grad = torch.tensor([norm], dtype=torch.float64)
        result = pipeline.clip(pairs, optimizer)
    return result


@pytest.mark.parametrize(
    "before, after, limit, message",
    [
        ("monitor", "autoclip", 1.3, "'autoclip' starts from the 3 healthy norms"),
        ("monitor", {"type": "autoclip", "scope": "layer"}, 1.3, "3 healthy norms"),
        ("monitor", "auto", 4, "'auto' starts from"),
        ("autoclip", {"type": "autoclip", "percentile": 50}, 2.5, "the history of 'autoclip'"),
        (
            "autoclip",
            {"type": "chain", "clippers": ["monitor", "autoclip"]},
            1.3,
            "history of 'autoclip'",
        ),
        (
            {"type": "chain", "clippers": [{**NORM, "max_norm": 0.1}, "autoclip"]},
            "autoclip",
            1.3,
            "no rule's",
        ),
        ("autoclip", {"type": "autoclip", "scope": "module"}, 1.3, "no rule's history"),
        ("autoclip", NORM, 1, "no rule's history"),
    ],
)
def test_a_changed_block_keeps_what_it_can_and_says_so(
    tmp_path, caplog, before, after, limit, message
):
    first, second = Pipeline(before, tmp_path), Pipeline(after, tmp_path)
    through(first, [1, 2, 3])
    saved = first.state_dict()
    through(first, [1e9, 1e12])
    second.load_state_dict(saved)
    assert through(second, [2e10]).norm_after == approx(limit)
    assert message in caplog.text and second.clipper.completed_steps == 4


def test_a_built_in_rule_imports_only_what_a_users_rule_can():
    for path in (ROOT / "allennlp_clip" / "clippers").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and re.match(
                r"allennlp_clip(?!.clippers)", node.module
            ):
                assert {each.name for each in node.names} <= set(allennlp_clip.__all__), path.name
