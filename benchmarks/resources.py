"""Accuracy, memory, and the cost of a long history."""

import io
import math
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from allennlp_clip import AutoClipper, NormClipper, ValueClipper
from benchmarks.calls import primed
from benchmarks.models import Model, bert_base
from benchmarks.timing import at_most, header, race, row


def norm_errors() -> "tuple[float, float]":
    model = Model(bert_base())
    exact = math.sqrt(sum(float(g.double().square().sum()) for g in model.gradients))
    ours = NormClipper(1e9)(model.named).norm
    theirs = float(torch.nn.utils.clip_grad_norm_(model.parameters, 1e9))
    return abs(ours / exact - 1), abs(theirs / exact - 1)


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def extra_memory() -> float:
    """The rise in peak resident memory, as a share of the gradients. Needs a fresh process."""
    model = Model(bert_base())
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = resident("VmRSS")
    for clipper in (NormClipper(1), AutoClipper(scope="layer"), ValueClipper(1)):
        model.reset()
        clipper(model.named)
    return (resident("VmHWM") - before) / (4 * model.size)


def long_history() -> "tuple[float, float]":
    """On one small tensor, so that the history is as much of the call as it can be."""
    model = Model({"weight": (16,)})
    gradient, late = model.gradients[0], primed(model, 4, 1_000_000)
    clippers = {"late": late}

    def reset(name: str) -> None:
        if name == "early":
            clippers[name] = primed(model, 4, 1000)

    def steps(name: str) -> None:
        for _ in range(100):
            gradient.uniform_(1, 2)
            clippers[name](model.named)

    times = race({"early": lambda: steps("early"), "late": lambda: steps("late")}, 61, reset)
    saved, state = io.BytesIO(), late.state_dict()
    torch.save(state, saved)
    return times.ratio("late", "early"), saved.tell() / state["rule"]["parts"]["global"]["recorded"]


def main() -> None:
    header("Accuracy, memory and history", "Figure", "Result")
    ours, theirs = norm_errors()
    row("BERT-base: the norm's error against float64", at_most(ours, 1e-5, ""))
    row("The same for `clip_grad_norm_`", f"{theirs:.2g}")
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            memory = at_most(100 * pool.submit(extra_memory).result(), 5, "%")
    except OSError:
        memory = "not measured: it needs Linux's /proc"
    row("BERT-base: extra peak memory / the gradients' size", memory)
    slowdown, size = long_history()
    row("AutoClip: step 1,000,000 / step 1,000", at_most(slowdown, 1.5))
    row("AutoClip: checkpoint bytes per norm", f"{size:.2f}")
