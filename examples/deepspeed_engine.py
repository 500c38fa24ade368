"""ZeRO 2. Run it with python for one process, or with torchrun for more."""

import os

import deepspeed
import torch
import toy

from allennlp_clip.frameworks.deepspeed import attach

alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
os.environ.update({"MASTER_PORT": "29500", **alone, **os.environ})
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a compile on the CPU.
deepspeed.init_distributed(
    "nccl" if torch.cuda.is_available() else "gloo", auto_mpi_discovery=False
)

model = toy.Regression()
config = {
    "train_micro_batch_size_per_gpu": 32,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
    "zero_allow_untested_optimizer": True,
}
optimizer = torch.optim.SGD(model.parameters(), toy.LEARNING_RATE)
engine, _, batches, _ = deepspeed.initialize(
    model=model, optimizer=optimizer, training_data=toy.dataset(), config=config
)
clipping = attach({"type": "auto"}, engine, log_dir="runs/deepspeed")

for batch in batches:
    loss = engine(**{key: value.to(engine.device) for key, value in batch.items()})["loss"]
    engine.backward(loss)
    engine.step()
clipping.close()
print(f"Last loss: {loss.item():.3f}")
