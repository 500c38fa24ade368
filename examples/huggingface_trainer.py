"""Afterwards: clip-report runs/huggingface"""

import toy
from transformers import Trainer, TrainingArguments

from allennlp_clip.frameworks.huggingface import attach

arguments = TrainingArguments(
    "runs/huggingface",
    optim="sgd",
    learning_rate=toy.LEARNING_RATE,
    per_device_train_batch_size=32,
    num_train_epochs=1,
    logging_steps=25,
    report_to=[],
)
trainer = Trainer(toy.Regression(), arguments, train_dataset=toy.dataset())
attach({"type": "auto"}, trainer)
trainer.train()
