"""Trains one tagger three times, unclipped and with two rules, and reports on the runs."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Optional

CONFIGS = Path(__file__).resolve().parents[1] / "training_config"
ALLENNLP = [sys.executable, "-W", "ignore", "-m", "allennlp"]


def train(config: str, folder: Path) -> Optional[float]:
    """Returns the validation accuracy, or None if the loss became NaN."""
    print(f"$ allennlp train training_config/{config} -s {folder} --force", flush=True)
    done = subprocess.run(
        [*ALLENNLP, "train", str(CONFIGS / config), "-s", str(folder), "--force"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode == 0:
        accuracy = json.loads((folder / "metrics.json").read_text())["validation_accuracy"]
        print(f"Finished with a validation accuracy of {accuracy:.1%}.\n")
        return accuracy
    if "NonFiniteGradientError" not in done.stdout:
        sys.exit(done.stdout)
    print("Diverged: the loss is no longer finite.\n")
    return None


def main() -> None:
    out = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/demo")
    runs = [out / "unclipped", out / "autoclip", out / "auto"]
    print("Without clipping. The 'monitor' block only measures.")
    unclipped = train("monitor.jsonnet", runs[0])
    clipped = []
    for run in runs[1:]:
        print(f"The same model, data and seed, with gradient_clipper: {{ type: '{run.name}' }}.")
        clipped.append(train(f"{run.name}.jsonnet", run) or 0)

    report = ["clip-report", *map(str, runs), "--plot", str(out / "report.png")]
    print("$ allennlp", *report, flush=True)
    done = subprocess.run([*ALLENNLP, *report], stderr=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    if min(clipped) <= (unclipped or 0):
        sys.exit("A rule did no better than no clipping, which it should have.")


if __name__ == "__main__":
    main()
