"""Steps each parameter as soon as its gradient is there. Needs torch 2.1 or later."""

import torch
import toy

import allennlp_clip

model = toy.Regression()
optimizers = {p: torch.optim.Adam([p], 0.02) for p in model.parameters()}
block = {"type": "autoclip", "scope": "parameter"}
clipping = allennlp_clip.BackwardClipping(block, model, log_dir="runs/fused_back_pass")


def step(parameter: torch.Tensor) -> None:
    if clipping.clip_parameter(parameter, optimizers[parameter]):
        optimizers[parameter].step()
    parameter.grad = None


for parameter in model.parameters():
    parameter.register_post_accumulate_grad_hook(step)
for batch in toy.batches():
    loss = model(**batch)["loss"]
    loss.backward()
    clipping.end_step(loss)
clipping.close()
print(f"Last loss: {loss.item():.3f}")
