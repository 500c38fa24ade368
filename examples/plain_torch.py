"""Afterwards: clip-report runs/plain_torch"""

import torch
import toy

import allennlp_clip

model = toy.Regression()
optimizer = torch.optim.SGD(model.parameters(), toy.LEARNING_RATE)
clipping = allennlp_clip.attach({"type": "auto"}, model, optimizer, log_dir="runs/plain_torch")

for batch in toy.batches():
    optimizer.zero_grad()
    loss = model(**batch)["loss"]
    clipping.observe(loss)  # The log, the guard and 'auto' all use it.
    loss.backward()
    optimizer.step()
clipping.close()
print(f"Last loss: {loss.item():.3f}")
