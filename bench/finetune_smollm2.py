"""An ordinary Trainer script, on batches of varying lengths. It waits at times, to have its memory read."""

import json
import random
import sys

import torch
from transformers import LlamaForCausalLM, Trainer, TrainingArguments

import stepkit

STEPS, BATCH, SHORTEST, LONGEST = map(int, sys.argv[2:] or (8, 2, 96, 384))


def wait(**figures):
    print(json.dumps({"waits": True, **figures}), flush=True)
    sys.stdin.readline()


def collate(rows):
    """Each batch has a length of its own, as with padding to its longest text."""
    tokens = torch.stack(rows)[:, : random.randint(SHORTEST, LONGEST)].clone()
    return {"input_ids": tokens, "labels": tokens}


wait()
model = LlamaForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
wait()
torch.manual_seed(0)
texts = list(torch.randint(model.config.vocab_size, (STEPS * BATCH, LONGEST)))
arguments = TrainingArguments(
    sys.argv[1],
    per_device_train_batch_size=BATCH,
    max_steps=STEPS,
    logging_steps=1,
    save_strategy="no",
    use_cpu=True,
    disable_tqdm=True,
    remove_unused_columns=False,
)
trainer = Trainer(model, arguments, collate, texts)
result = trainer.train()
wait(
    seconds=result.metrics["train_runtime"],
    losses=[entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
    peak_bytes=stepkit.memory_stats("cpu").peak_bytes,
)
