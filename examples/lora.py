"""
Fine-tunes distilgpt2, which it downloads, on generated sentences and one of gibberish.
Afterwards, `clip-report runs/distilgpt2` shows the norms, and names any batch that spiked.
"""

from pathlib import Path

import transformers

from allennlp_clip.frameworks.huggingface import attach

NAME = "distilbert/distilgpt2"
TAGGED = Path(__file__).resolve().parents[1] / "training_config" / "data" / "train.txt"

lines = TAGGED.read_text().splitlines()[:47]
texts = [" ".join(pair.split("/")[0] for pair in line.split()) for line in lines]
texts.append("Zq7}~ vxk@@ 0Oj;; qqz")

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
arguments = transformers.TrainingArguments(
    "runs/distilgpt2",
    learning_rate=1e-4,
    per_device_train_batch_size=4,
    num_train_epochs=3,
    logging_steps=6,
    save_strategy="no",
    report_to=[],
)
trainer = transformers.Trainer(
    transformers.AutoModelForCausalLM.from_pretrained(NAME),
    arguments,
    train_dataset=[tokenizer(text) for text in texts],
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    processing_class=tokenizer,
)
attach({"type": "auto"}, trainer)
trainer.train()
