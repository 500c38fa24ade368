"""Real processes, joined by gloo on loopback."""

import datetime

import torch
import torch.distributed as dist


def _worker(rank, function, store, ranks):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=ranks, rank=rank)
    function(rank)
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(function, tmp_path, ranks=2):
    torch.multiprocessing.spawn(_worker, (function, tmp_path / "store", ranks), nprocs=ranks)
