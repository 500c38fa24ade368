import os
import re
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from multiprocessing.connection import Client, Listener
from pathlib import Path

from allennlp_clip import Callback
from tests.support.logs import ROOT
from tests.support.processes import run_module


def fenced(language, page):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def register_the_manuals_callback():
    if "send_alarms" not in Callback.list_available():
        snippets = fenced("python", ROOT / "docs" / "extending.md")
        exec(next(text for text in snippets if "send_alarms" in text), {"__name__": "snippet"})


def shell(script, folder):
    """Runs a page's commands as in a checkout, with this interpreter."""
    for name in ("training_config", "examples"):
        if not (folder / name).exists():
            (folder / name).symlink_to(ROOT / name)
    with forked_allennlp() as commands:
        path = os.pathsep.join([commands, str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = {**os.environ, "PATH": path}
        return subprocess.run(
            ["sh", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True
        )


CLIENT = """
import os, sys
from multiprocessing.connection import Client

server = Client(os.path.join(os.path.dirname(sys.argv[0]), "socket"))
server.send((sys.argv[1:], os.getcwd(), dict(os.environ)))
code, stdout, stderr = server.recv()
sys.stdout.write(stdout)
sys.stderr.write(stderr)
sys.exit(code)
"""


@contextmanager
def forked_allennlp():
    """Yields a folder with an `allennlp` command that runs the real one through `run_module`."""

    def serve():
        while True:
            with listener.accept() as client:
                request = client.recv()
                if request is None:
                    return
                arguments, cwd, environment = request
                done = run_module("allennlp", arguments, cwd, **environment)
                client.send((done.returncode, done.stdout, done.stderr))

    with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/socket") as listener:
        command = Path(folder, "allennlp")
        command.write_text(f"#!{sys.executable}{CLIENT}")
        command.chmod(0o755)
        server = threading.Thread(target=serve)
        server.start()
        try:
            yield folder
        finally:
            with Client(listener.address) as client:
                client.send(None)
            server.join()


def words(text):
    """The figures, and so the line breaks, vary with the stack and the CPU."""
    return " ".join(re.sub(r"\d[\d.,e+]*", "0", text).split())
