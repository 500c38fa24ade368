"""Every block in the docs builds, every snippet runs, and every link leads somewhere."""

import inspect
import json
import re

import _jsonnet
import pytest
from pytest import approx

import allennlp_clip
from tests.support import runs
from tests.support.docs import fenced, register_the_manuals_callback, shell, words
from tests.support.runs import ROOT, column, config, train
from tests.support.tensors import build, feed

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = [*PAGES, *sorted(ROOT.glob("allennlp_clip/rules/*.py"))]


def blocks():
    for page in SOURCES:
        inline = re.findall(r"`(gradient_clipper: \{[^`]*\})`", page.read_text(encoding="utf-8"))
        for text in fenced("jsonnet", page) + inline:
            yield pytest.param(text, id=page.name)


RULE, OTHER_RULE, COMBINATOR, _, LOOP, TRAINER = fenced("python", ROOT / "docs" / "extending.md")


@pytest.fixture(scope="module", autouse=True)
def registered():
    register_the_manuals_callback()
    for snippet in (RULE, OTHER_RULE, COMBINATOR, TRAINER):
        exec(snippet, {"__name__": "snippet"})


@pytest.mark.parametrize("text", blocks())
def test_each_block_trains_the_example(tmp_path, text):
    settings = json.loads(_jsonnet.evaluate_snippet("block", f"{{ {text} }}"))
    block = settings.get("trainer", settings)["gradient_clipper"]
    made = config(block, num_epochs=1)
    if "max_attention_logit" in block:
        sizes = {"input_dim": 32, "num_layers": 1, "feedforward_hidden_dim": 32}
        made["model"]["encoder"] = {"type": "pytorch_transformer", **sizes}
    assert len(column(train(tmp_path / "run", made), "step")) == runs.STEPS


def test_the_threshold_rule():
    results = feed(build({"type": "moving_mean"}), [1, 1.5, 50])
    assert [result.threshold for result in results] == approx([2, 2, 2.1])
    assert [result.clipped for result in results] == [False, False, True]


def test_the_other_rule_in_the_custom_trainer(tmp_path):
    run = train(tmp_path / "run", config("clamp_biases", type="my_trainer", note="hello"))
    assert any(column(run, "clipped"))
    assert "has no key" not in (run / "out.log").read_text()


def test_the_combinator():
    block = {
        "type": "alternate",
        "odd": {"type": "norm", "max_norm": 1},
        "even": {"type": "monitor"},
    }
    assert [result.norm_after for result in feed(build(block), [5, 5, 5])] == approx([1, 5, 1])


@runs.needs_torch_2
def test_the_plain_loop():
    names = {}
    exec(LOOP, names)
    assert names["model"].weight[0].tolist() == approx([1] * 4, abs=0.05)
    assert names["checkpoint"]["clipper"]["steps"] == 100


def test_the_rescue_page(tmp_path):
    page = ROOT / "docs" / "rescue.md"
    done = [shell(script, tmp_path) for script in fenced("sh", page)]
    assert [each.returncode for each in done] == [0, 0, 0, 0], done[-1].stderr
    printed = words(" ".join(each.stdout for each in done))
    shown = [line for text in fenced("text", page) for line in text.splitlines()]
    stable = [
        line
        for line in shown
        if re.search("diverged|Recommendation|auto|rescue|went back|too high", line)
    ]
    assert len(stable) > 8
    for line in stable:
        assert words(line) in printed
    assert runs.metrics(tmp_path / "runs" / "failed")["validation_accuracy"] < 0.5
    for name in ("failed-rescued", "saved"):
        assert runs.metrics(tmp_path / "runs" / name)["validation_accuracy"] > 0.9


def test_the_api_page_has_every_name_with_its_arguments():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    listed = dict(re.findall(r"^\| `(\w+)(?:\((.*?)\))?` \|", page, re.MULTILINE))
    assert sorted(listed) == sorted(allennlp_clip.__all__)
    for name, arguments in listed.items():
        if arguments:
            own = inspect.signature(getattr(allennlp_clip, name)).parameters
            assert arguments.split(", ") == [each for each in own if each != "kwargs"], name


def test_the_sweep(tmp_path):
    (script,) = fenced("sh", ROOT / "docs" / "config.md")
    assert shell(script, tmp_path).returncode == 0
    assert runs.steps(tmp_path / "runs" / "p50")[0]["clipper"]["percentile"] == 50
    assert (tmp_path / "runs" / "sweep.pdf").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
