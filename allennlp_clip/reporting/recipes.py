"""How each framework takes a block and a checkpoint, in its own language."""

import shlex
from pathlib import Path
from typing import Any, Dict, Optional

from allennlp_clip.reporting.run import Run


def rescue_command(run: Run) -> Optional[str]:
    """Returns the `clip-rescue` command for an AllenNLP run, and `None` for any other."""
    if run.framework != "allennlp" or not (run.folder / "config.json").is_file():
        return None
    folder = run.folder if run.folder.name not in ("", "..") else run.folder.resolve()
    old = f"./{folder}" if str(folder).startswith("-") else str(folder)
    return shlex.join(["allennlp", "clip-rescue", old, "-s", f"{old}-rescued"])


def python(run: Run, block: Optional[Dict[str, Any]], checkpoint: Optional[str]) -> Optional[str]:
    """Returns the lines of Python that attach a block, and resume, in the run's framework."""
    framework = run.framework if block is not None else None
    if framework == "huggingface":
        resume = f"resume_from_checkpoint={checkpoint!r}" if checkpoint else ""
        return (
            "from allennlp_clip.frameworks.huggingface import attach\n"
            "trainer.args.max_grad_norm = 0\n"
            f"attach({block!r}, trainer)\n"
            f"trainer.train({resume})"
        )
    if framework == "lightning":
        resume = f", ckpt_path={checkpoint!r}" if checkpoint else ""
        return (
            "from allennlp_clip.frameworks.lightning import GradientClipping\n"
            "trainer.gradient_clip_val = None\n"
            f"trainer.callbacks.insert(0, GradientClipping({block!r}))  # In place of any other.\n"
            f"trainer.fit(model{resume})"
        )
    if framework == "deepspeed":
        path = Path(checkpoint or "")
        resume = f"\nengine.load_checkpoint({str(path.parent)!r}, {path.name!r})"
        return (
            "from allennlp_clip.frameworks.deepspeed import attach\n"
            f"attach({block!r}, engine){resume if checkpoint else ''}"
        )
    if framework == "torch":
        return f"clipping = allennlp_clip.attach({block!r}, model, optimizer)"
    return None
