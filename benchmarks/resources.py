"""Accuracy, memory, and the cost of a long history."""

import io
import math
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from allennlp_clip import AGCClipper, AutoClipper, NormClipper, ValueClipper
from benchmarks.calls import primed
from benchmarks.models import Model, bert_base
from benchmarks.timing import header, race, row


def norm_errors(dtype: torch.dtype) -> "tuple[float, float]":
    model = Model(bert_base(), dtype)
    exact = math.sqrt(sum(float(g.double().square().sum()) for g in model.gradients))
    ours = NormClipper(1e9)(model.named).norm
    theirs = float(torch.nn.utils.clip_grad_norm_(model.parameters, 1e9))
    return abs(ours / exact - 1), abs(theirs / exact - 1)


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def extra_memory() -> float:
    """The rise in peak resident memory, as a share of the gradients. Needs a fresh process."""
    model = Model(bert_base())
    NormClipper(1)(Model({"weight": (1,)}).named)  # The first call imports part of torch.
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = resident("VmRSS")
    for clipper in (NormClipper(1), AutoClipper(scope="layer"), ValueClipper(1), AGCClipper()):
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
    return times.ratio("late", "early"), saved.tell() / len(
        late.state["parts"]["global"]["history"]
    )


def main() -> None:
    header("Accuracy, memory and history", "What", "Result")
    for dtype in (torch.float32, torch.bfloat16):
        errors = " and ".join(f"{error:.1g}" for error in norm_errors(dtype))
        row(f"BERT-base, {dtype}: our norm's error against float64, and torch's", errors)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            memory = f"{pool.submit(extra_memory).result():.1%}"
    except OSError:
        memory = "not measured: it needs Linux's /proc"
    row("BERT-base: extra peak memory / the gradients' size", memory)
    slowdown, size = long_history()
    row("AutoClip: step 1,000,000 / step 1,000", f"{slowdown:.2f}")
    row("AutoClip: checkpoint bytes per norm", f"{size:.2f}")
