"""
Real processes: ranks that are joined by gloo on loopback, and commands.

To import AllenNLP or a framework takes up to ten seconds, so they are forked from a server that has
done so once. A test of what happens at an interpreter's start uses `subprocess`.
"""

import datetime
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.checks import let_errors_through

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(  # Any that is not installed is passed over.
    [
        "allennlp_clip",
        "torch._dynamo",
        "pytest",
        "hypothesis",
        "matplotlib.figure",
        "torch.distributed.fsdp",
        "torch.distributed.tensor",
        "torch.distributed.checkpoint.state_dict",
        "transformers.trainer",
        "lightning.pytorch",
    ]
)


def on_ranks(function, tmp_path, ranks=2, *arguments):
    settings = function, arguments, tmp_path / "store", ranks, free_port(), dict(os.environ)
    torch.multiprocessing.start_processes(_worker, settings, ranks, start_method="forkserver")


def run_module(module, arguments, cwd=None, **environment):
    """As `subprocess.run` of `python -m module`, with its output captured as text."""
    command = [module, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        settings = command, cwd or os.getcwd(), {**os.environ, **environment}, outputs
        process = SERVER.Process(target=_run_as_main, args=settings)
        process.start()
        process.join(600)
        process.kill()
        process.join()
        texts = [path.read_text(errors="replace") for path in outputs]
    return subprocess.CompletedProcess(command, process.exitcode, *texts)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def gloo_threads():
    names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
    return [name for name in names if "gloo" in name]


def assert_same_on_all_ranks(value):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, value)
    assert all(each == found[0] for each in found), found


def _set_environment(environment):
    """The server has the one that it was started in."""
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    let_errors_through()


def _run_as_main(command, cwd, environment, outputs):
    _set_environment(environment)
    os.chdir(cwd)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    torch.multiprocessing.spawn = partial(
        torch.multiprocessing.start_processes, start_method="fork"
    )
    # torch rebuilds its thread pool on first use after a fork, which two threads must not race to.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    sys.argv = command
    try:
        runpy.run_module(command[0], run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())  # As the interpreter would. AllenNLP logs the error there.
        sys.exit(1)


def _worker(rank, function, arguments, store, ranks, port, environment):
    _set_environment(environment)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_PORT=str(port))
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1")
    timeout = datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=ranks, rank=rank)
    function(rank, *arguments)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
