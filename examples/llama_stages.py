"""
A small Llama in two pipeline stages, each sharded by FSDP2. It needs transformers 5.

    torchrun --standalone --nproc-per-node 4 examples/llama_stages.py

It uses the GPUs if there is one for each rank, and otherwise the CPU.
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from transformers import LlamaConfig, LlamaForCausalLM

import allennlp_clip

STAGES, MICROBATCHES, STEPS = 2, 2, 40
VOCABULARY, LENGTH, BATCH_SIZE = 64, 16, 8


class LlamaStage(nn.Module):
    """Some of a Llama's layers. The first stage also embeds, and the last also predicts."""

    def __init__(self, llama, index):
        super().__init__()
        body, is_last = llama.model, index == STAGES - 1
        own = torch.arange(len(body.layers)).chunk(STAGES)[index].tolist()
        self.embed = body.embed_tokens if index == 0 else nn.Identity()
        self.rotary = body.rotary_emb
        self.layers = nn.ModuleDict({str(i): body.layers[i] for i in own})
        self.head = nn.Sequential(body.norm, llama.lm_head) if is_last else nn.Identity()

    def forward(self, inputs):
        hidden = self.embed(inputs)
        positions = self.rotary(hidden, torch.arange(LENGTH, device=hidden.device)[None])
        for layer in self.layers.values():
            hidden = layer(hidden, position_embeddings=positions)
        return self.head(hidden)


def cross_entropy(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main():
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpus else "gloo")
    shape = STAGES, dist.get_world_size() // STAGES
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("pp", "dp"))
    index, pipeline_group = mesh["pp"].get_local_rank(), mesh["pp"].get_group()

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=4, **sizes))
    model = fully_shard(LlamaStage(llama, index).to(device), mesh=mesh["dp"])
    stage = PipelineStage(model, index, STAGES, device, group=pipeline_group)
    schedule = ScheduleGPipe(stage, MICROBATCHES, cross_entropy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    clipping = allennlp_clip.attach(
        {"type": "auto"},
        model,
        optimizer,
        log_dir="runs/llama_stages",
        process_group=allennlp_clip.Stages(pipeline_group),
    )
    torch.manual_seed(mesh["dp"].get_local_rank())  # The stages of one replica share their data.
    for _ in range(STEPS):
        counting = (torch.randint(VOCABULARY, (BATCH_SIZE, 1)) + torch.arange(LENGTH + 1)).to(
            device
        )
        tokens, losses = counting % VOCABULARY, []
        if stage.is_first:
            schedule.step(tokens[:, :-1])
        elif stage.is_last:
            schedule.step(target=tokens[:, 1:], losses=losses)
            clipping.observe(torch.stack(losses).mean())  # Only the last stage has the loss.
        else:
            schedule.step()
        optimizer.step()
        optimizer.zero_grad()
    clipping.close()
    if dist.get_rank() == 0:
        print(allennlp_clip.report("runs/llama_stages"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
