"""Trains one tagger twice, without clipping and with AutoClip, and reports on both runs."""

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
    if "nan loss encountered" not in done.stdout:
        sys.exit(done.stdout)
    print("Diverged: nan loss encountered.\n")
    return None


def main() -> None:
    out = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/demo")
    runs = [out / "unclipped", out / "autoclip"]
    print("Without clipping. The 'monitor' block only measures.")
    unclipped = train("monitor.jsonnet", runs[0])
    print("The same model, data and seed, with gradient_clipper: { type: 'autoclip' }.")
    clipped = train("autoclip.jsonnet", runs[1])

    report = ["clip-report", *map(str, runs), "--plot", str(out / "report.png")]
    print("$ allennlp", *report, flush=True)
    done = subprocess.run([*ALLENNLP, *report], stderr=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    if clipped is None or clipped <= (unclipped or 0):
        sys.exit("AutoClip did not do better than no clipping, which it should have.")


if __name__ == "__main__":
    main()
