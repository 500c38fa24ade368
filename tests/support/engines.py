"""Starts DeepSpeed in a process that has joined a gloo group."""

import gc
import os


def start_deepspeed(device="cpu"):
    os.environ["DS_ACCELERATOR"] = device
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes a minute to compile.
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    gc.freeze()  # DeepSpeed collects garbage many times over.
    return deepspeed


def zero_config(stage, offload=False, **more):
    zero = {"stage": stage, **({"offload_optimizer": {"device": "cpu"}} if offload else {})}
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {**zero, **buckets},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **more,
    }
