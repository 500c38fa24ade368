"""Trains one tagger under SGD and under AdamW, with rules that fail and rules that save it."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Optional

CONFIGS = Path(__file__).resolve().parents[1] / "training_config"
ALLENNLP = [sys.executable, "-W", "ignore", "-m", "allennlp"]
GRADIENT_ONLY = "{'trainer.gradient_clipper': {type: 'auto', max_update: null}}"


def train(config: str, folder: Path, overrides: Optional[str] = None) -> float:
    """Returns the validation accuracy, or 0 if the loss became NaN."""
    more = ["--overrides", overrides] if overrides else []
    shown = f' --overrides "{overrides}"' if overrides else ""
    print(f"$ allennlp train training_config/{config} -s {folder} --force{shown}", flush=True)
    done = subprocess.run(
        [*ALLENNLP, "train", str(CONFIGS / config), "-s", str(folder), "--force", *more],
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
    return 0.0


def report(*arguments: object) -> None:
    command = ["clip-report", *map(str, arguments)]
    print("$ allennlp", *command, flush=True)
    done = subprocess.run([*ALLENNLP, *command], stderr=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    print()


def main() -> None:
    out = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/demo")
    runs = [out / name for name in ("unclipped", "autoclip", "auto", "adam-clipped", "adam-auto")]
    print("Under SGD, without clipping. The 'monitor' block only measures.")
    unclipped = train("monitor.jsonnet", runs[0])
    clipped = []
    for run in runs[1:3]:
        print(f"The same model, data and seed, with gradient_clipper: {{ type: '{run.name}' }}.")
        clipped.append(train(f"{run.name}.jsonnet", run))
    print("Under AdamW at 100 times a good rate, with limits on the gradient alone.")
    unbounded = train("adam_too_high.jsonnet", runs[3], GRADIENT_ONLY)
    print("The same, with 'auto' as it comes, which goes back and lowers the rate.")
    bounded = train("adam_too_high.jsonnet", runs[4])

    report(runs[0])
    report(*runs, "--plot", out / "report.png")
    if min(clipped) <= unclipped or bounded <= unbounded:
        sys.exit("A rule did no better than the run that it was to save.")


if __name__ == "__main__":
    main()
