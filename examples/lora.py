"""
Fine-tunes distilgpt2 with LoRA on the Python manual. It downloads the model, and needs peft.

    python examples/lora.py FOLDER RATE [--clip]
"""

import argparse
from pydoc_data.topics import topics

import peft
import transformers

from allennlp_clip.frameworks.huggingface import attach

NAME = "distilbert/distilgpt2"

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("rate", type=float)
parser.add_argument("--clip", action="store_true", help="attach the block {'type': 'auto'}")
given = parser.parse_args()

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
tokens = tokenizer(" ".join(" ".join(topics.values()).split()[:10_000]), verbose=False).input_ids
rows = [{"input_ids": tokens[i : i + 24]} for i in range(0, len(tokens), 24)]

lora = peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=32, fan_in_fan_out=True)
model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(NAME), lora)
arguments = transformers.TrainingArguments(
    given.folder,
    learning_rate=given.rate,
    per_device_train_batch_size=2,
    max_steps=60,
    warmup_steps=20,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=20,
    eval_on_start=True,
    report_to=[],
)
trainer = transformers.Trainer(
    model,
    arguments,
    train_dataset=rows[1::2],
    eval_dataset=rows[::24],
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    processing_class=tokenizer,
)
if given.clip:
    attach({"type": "auto"}, trainer)
trainer.train()
