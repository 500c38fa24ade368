"""Afterwards: clip-report runs/accelerate"""

import torch
import toy
from accelerate import Accelerator

import allennlp_clip

accelerator, model = Accelerator(gradient_accumulation_steps=2), toy.Regression()
optimizer = torch.optim.SGD(model.parameters(), toy.LEARNING_RATE)
model, optimizer, batches = accelerator.prepare(model, optimizer, toy.batches())
clipping = allennlp_clip.attach(
    {"type": "auto"}, model, optimizer, accelerator.scaler, "runs/accelerate"
)

for batch in batches:
    with accelerator.accumulate(model):
        loss = model(**batch)["loss"]
        clipping.observe(loss / accelerator.gradient_accumulation_steps)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
clipping.close()
print(f"Last loss: {loss.item():.3f}")
