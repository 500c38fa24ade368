"""The tests and the benchmarks of a GPU, as one table. On the CPU it runs a small model instead."""

import argparse
import logging
import os
import subprocess
import sys
from contextlib import ExitStack
from typing import Callable, Dict, List

import torch

import allennlp_clip
from benchmarks.gpt import GPT_2, SMALL, STOCK, WAYS, Size, Training
from benchmarks.timing import header, race, row
from tests.support.cuda import syncs

_STEPS = 50  # In one way's turn. That holds two of a roll-back's snapshots, at their closest.
_WARM_UP = 5

Rows = Dict[str, Dict[str, str]]
"""By the row's name, and then by the way of clipping."""


def step_times(training: Training) -> Rows:
    """The ways take turns on one model."""
    step: List[Callable[[], None]] = []
    with ExitStack() as attached:

        def begin(way: str) -> None:
            attached.close()
            step[:] = [attached.enter_context(training.clipped_by(way))]
            _repeat(step[0], _WARM_UP)

        times = race(dict.fromkeys(WAYS, lambda: _repeat(step[0], _STEPS)), 5, begin, warmup=0)
    return {
        "One step, in ms": {way: f"{float(times.ms(way)) / _STEPS:.3g}" for way in WAYS},
        f"Time against {STOCK}": {way: f"{times.ratio(way, STOCK):.3f}" for way in WAYS},
    }


def memory_and_waits(training: Training) -> Rows:
    peaks, waits = {}, {}
    for way in WAYS:
        torch.cuda.reset_peak_memory_stats()
        with training.clipped_by(way) as step:
            _repeat(step, _WARM_UP)
            with syncs() as found:
                _repeat(step, _STEPS)
        peaks[way], waits[way] = torch.cuda.max_memory_allocated(), len(found) / _STEPS
    return {
        "Peak memory, in MB": {way: f"{peaks[way] / 1e6:.0f}" for way in WAYS},
        f"Memory against {STOCK}": {way: f"{peaks[way] / peaks[STOCK]:.3f}" for way in WAYS},
        "Waits for the device in a step": {way: f"{waits[way]:.2f}" for way in WAYS},
    }


def final_loss(size: Size, device: str, multiple: int, way: str) -> str:
    """After a warm-up and a linear decay."""
    training, rise = Training(size, device, size.rate * multiple), size.steps // 10
    schedule = torch.optim.lr_scheduler.LambdaLR(
        training.optimizer, lambda i: min((i + 1) / rise, (size.steps - i) / (size.steps - rise))
    )
    with training.clipped_by(way) as step:
        try:
            for _ in range(size.steps):
                step()
                schedule.step()
        except allennlp_clip.NonFiniteGradientError:
            return "stopped"
    return f"{training.held_out_loss():.3f}"


def benchmark(size: Size, device: str) -> Rows:
    training = Training(size, device, size.rate)
    rows = {**step_times(training), **(memory_and_waits(training) if device == "cuda" else {})}
    del training
    for multiple in (1, 10, 100):
        print(f"Training at {multiple} times the rate", flush=True)
        losses = {way: final_loss(size, device, multiple, way) for way in (STOCK, "auto")}
        rows[f"Held-out loss at {multiple} times the rate"] = losses
    return rows


def run_tests(with_allennlp: str, device: str) -> bool:
    own = ["tests/test_cuda.py", "tests/frameworks/allennlp/test_cuda.py", "tests/conformance"]
    others = ["tests/conformance", "-k", "lightning or fabric or deepspeed"]
    environment = {**os.environ, "CONFORMANCE_DEVICE": device}
    codes = [
        subprocess.call([python, "-m", "pytest", "-q", *arguments], env=environment)
        for python, arguments in [(with_allennlp, own), (sys.executable, others)]
    ]
    return not any(codes)


def _repeat(step: Callable[[], None], count: int) -> None:
    for _ in range(count):
        step()


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.gpu_check")
    parser.add_argument("python", help="an interpreter that has AllenNLP, for the tests")
    parser.add_argument("device", choices=["cuda", "cpu"])
    args = parser.parse_args()
    is_gpu = args.device == "cuda"
    if is_gpu and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. For a small trial on the CPU, run: make gpu-check DEVICE=cpu")
    have_passed = run_tests(args.python, args.device)
    logging.disable(logging.WARNING)
    rows = benchmark(GPT_2 if is_gpu else SMALL, args.device)
    where = f"GPT-2 on {torch.cuda.get_device_name()}" if is_gpu else "A small GPT on the CPU"
    header(f"{where}, in bf16, with torch {torch.__version__}", "", *WAYS)
    for name, cells in rows.items():
        row(name, *(cells.get(way, "") for way in WAYS))
    print("\nThe tests passed." if have_passed else "\nSome tests failed, as shown above.")
    sys.exit(not have_passed)


if __name__ == "__main__":
    main()
