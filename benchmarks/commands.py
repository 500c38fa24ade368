"""What the start-up hook and the import add to an interpreter, and what a report costs."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import header, row

# Run with -S, so that nothing has loaded the hook yet. `site` itself imports os.
HOOK = """
import os, sys, time
sys.path.append(sys.argv[1])
start = time.perf_counter()
import _allennlp_clip_hook; _allennlp_clip_hook.install()
print(time.perf_counter() - start)
"""

# The seconds and the megabytes that a statement takes in a new interpreter.
COST = """
import re, sys, time
def now():
    peak = re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0]
    return time.perf_counter(), int(peak) / 1024
{before}
start = now()
{statement}
print(*(after - before for before, after in zip(start, now())))
"""
TORCH = COST.format(before="", statement="import torch")
PACKAGE = COST.format(before="import torch", statement="import allennlp_clip")
REPORT = COST.format(before="", statement="import _allennlp_clip_report as entry; entry.main()")


def python(*arguments: str) -> "list[float]":
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    return [float(word) for word in done.stdout.splitlines()[-1].split()]


def write_log(path: Path, steps: int) -> None:
    chance = random.Random(0)
    with open(path, "w") as file:
        for step in range(1, steps + 1):
            norm = chance.lognormvariate(0, 0.5)
            record = {"step": step, "epoch": 0, "norm": norm, "threshold": 1.5}
            record.update(clipped=norm > 1.5, skipped=False, format_version=2, loss=norm)
            file.write(json.dumps({**record, "largest": f"layers.{step % 200}.weight"}) + "\n")


def main() -> None:
    header("Start-up and reports", "What", "Result")
    root = str(Path(__file__).resolve().parents[1])
    seconds = statistics.median(python("-S", "-c", HOOK, root)[0] for _ in range(21))
    row("The start-up hook", f"{1000 * seconds:.1f} ms")
    if not Path("/proc/self/status").exists():
        return
    with tempfile.TemporaryDirectory() as folder:
        write_log(Path(folder, "gradient_clipping.jsonl"), 1000)
        rounds = [
            [python("-c", code, folder) for code in (TORCH, PACKAGE, REPORT)] for _ in range(5)
        ]
        torch, package, report = np.median(rounds, axis=0)
        row("Importing the package, beyond torch", "{:.2f} s, {:.0f} MB".format(*package))
        row("A report on 1,000 steps, over importing torch", f"{report[0] / torch[0]:.2f}")
        write_log(Path(folder, "gradient_clipping.jsonl"), 1_000_000)
        figures = python("-c", REPORT, folder, "--plot", f"{folder}/plot.png")
        row("A report with `--plot` on a million steps", "{:.0f} s, {:.0f} MB".format(*figures))
