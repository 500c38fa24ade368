"""Real processes, joined by gloo on loopback."""

import datetime
import gc
import os
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def on_ranks(function, tmp_path, ranks=2, *arguments):
    settings = function, arguments, tmp_path / "store", ranks, free_port()
    torch.multiprocessing.spawn(_worker, settings, nprocs=ranks)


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


def _worker(rank, function, arguments, store, ranks, port):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_PORT=str(port))
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1")
    timeout = datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=ranks, rank=rank)
    function(rank, *arguments)
    if dist.is_initialized():
        dist.barrier()
        # A group's threads end only with its last reference, which a caught exception or a mock
        # may hold. One that outlives the interpreter asks for the GIL to free its last tensor,
        # and aborts the process with "terminate called without an active exception".
        gc.collect()
        dist.destroy_process_group()
    if gloo_threads():  # FSDP and DeepSpeed keep groups for good, so the interpreter must not end.
        sys.stdout.flush()
        os._exit(0)
