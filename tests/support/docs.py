import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.logs import ROOT


def fenced(language, page):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def shell(script, folder):
    """Runs a page's commands as in a checkout, with this interpreter."""
    for name in ("training_config", "examples"):
        if not (folder / name).exists():
            (folder / name).symlink_to(ROOT / name)
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    return subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True
    )


def words(text):
    """The figures, and so the line breaks, vary with the stack and the CPU."""
    return " ".join(re.sub(r"\d[\d.,e+]*", "0", text).split())
