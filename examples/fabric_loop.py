"""Afterwards: clip-report runs/fabric"""

import lightning
import torch
import toy

import allennlp_clip

fabric, model = lightning.Fabric(devices=1), toy.Regression()
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), toy.LEARNING_RATE))
scaler = getattr(fabric.strategy.precision, "scaler", None)
clipping = allennlp_clip.attach({"type": "auto"}, model, optimizer, scaler, "runs/fabric")

for batch in fabric.setup_dataloaders(toy.batches()):
    optimizer.zero_grad()
    loss = model(**batch)["loss"]
    clipping.observe(loss)
    fabric.backward(loss)
    optimizer.step()
clipping.close()
print(f"Last loss: {loss.item():.3f}")
