"""What the start-up hook adds to every interpreter, and what a report on a long run costs."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import at_most, header, row

# Run with -S, so that nothing has loaded the hook yet. `site` itself imports os.
HOOK = """
import os, sys, time
sys.path.append(sys.argv[1])
start = time.perf_counter()
import _allennlp_clip_hook; _allennlp_clip_hook.install()
print(time.perf_counter() - start)
"""

REPORT = """
import re, sys, time
def peak(): return int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0]) / 1024
start = time.perf_counter()
from allennlp.commands import main
before = peak()
main()
print(time.perf_counter() - start, before, peak())
"""


def python(*arguments: str) -> "list[float]":
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    return [float(word) for word in done.stdout.splitlines()[-1].split()]


def write_log(path: Path, steps: int) -> None:
    chance = random.Random(0)
    with open(path, "w") as file:
        for step in range(1, steps + 1):
            norm = chance.lognormvariate(0, 0.5)
            record = {"step": step, "epoch": 0, "norm": norm, "threshold": 1.5}
            record.update(clipped=norm > 1.5, skipped=False, format_version=1)
            file.write(json.dumps({**record, "largest": f"layers.{step % 200}.weight"}) + "\n")


def main() -> None:
    header("Start-up and reports", "Figure", "Result")
    root = str(Path(__file__).resolve().parents[1])
    seconds = statistics.median(python("-S", "-c", HOOK, root)[0] for _ in range(21))
    row("The start-up hook", at_most(1000 * seconds, 2, " ms"))
    if not Path("/proc/self/status").exists():
        return
    with tempfile.TemporaryDirectory() as folder:
        for steps in (250_000, 1_000_000):
            write_log(Path(folder, "gradient_clipping.jsonl"), steps)
            plot = ["--plot", f"{folder}/plot.png"]
            seconds, imports, peak = python("-c", REPORT, "clip-report", folder, *plot)
            row(
                f"`clip-report --plot`, {steps:,} steps",
                f"{at_most(seconds, 30, ' s')}; {at_most(peak, 500, ' MB')}, "
                f"of which importing AllenNLP takes {imports:.0f} MB",
            )
