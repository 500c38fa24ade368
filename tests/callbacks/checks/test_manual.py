"""Each mistake in docs/checks.md is named, alone and once, and its fix is not."""

import re

import pytest
import torch

from allennlp_clip.callbacks.checks.catalogue import CODES
from allennlp_clip.gradients.tensors.compat import TORCH
from tests.support.checks import failed_checks
from tests.support.docs import fenced
from tests.support.logs import ROOT
from tests.support.processes import on_ranks

PAGE = ROOT / "docs" / "checks.md"
EXAMPLES = dict(re.findall(r"## `(\w+)`\n.*?```diff\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL))
NEED_A_NEW_TORCH = {"clipped_upstream", "loss_scale_collapsed", "epsilon_underflows"}


def run_both(rank, code):
    for left_out, expected in [("+", [code]), ("-", [])]:
        lines = [line[1:] for line in EXAMPLES[code].splitlines() if line[0] != left_out]
        torch.manual_seed(rank)
        with failed_checks() as failed:
            exec("\n".join([*fenced("python", PAGE), *lines]), {})
        assert failed.codes == expected


def test_the_page_has_every_check():
    assert list(EXAMPLES) == CODES


@pytest.mark.parametrize("code", [code for code in CODES if code != "ranks_differ"])
def test_an_example(code):
    if code in NEED_A_NEW_TORCH and TORCH < (2, 3):
        pytest.skip("needs a scaler or float16 on the CPU")
    run_both(0, code)


@pytest.mark.slow
def test_the_example_on_two_ranks(tmp_path):
    on_ranks(run_both, tmp_path, 2, "ranks_differ")
