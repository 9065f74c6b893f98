"""An ordinary LoRA script. It waits after its imports, and before each step.

Its arguments are a checkpoint's folder, the tokens of a step, and any of `4bit` and `checkpointing`.
"""

import json
import os
import sys
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import BitsAndBytesConfig, LlamaForCausalLM

folder, tokens, *options = sys.argv[1:]
if is_rank := "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")


def wait(**figures):
    """Returns whether to go on."""
    if not int(os.environ.get("RANK", 0)):
        print(json.dumps({"waits": True, **figures}), flush=True)
        answer = torch.tensor(len(sys.stdin.readline()))
    else:
        answer = torch.tensor(0)
    if is_rank:
        torch.distributed.all_reduce(answer)
    return bool(answer)


def trainer(**changes):
    quantised = (
        BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4") if "4bit" in options else None
    )
    model = LlamaForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=quantised, device_map="cpu", **changes
    )
    if "checkpointing" in options:
        model.gradient_checkpointing_enable()
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).train()
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if is_rank else model
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

    def step():
        batch = torch.randint(model.config.vocab_size, (max(int(tokens) // 512, 1), min(int(tokens), 512)))
        (loss := wrapped(input_ids=batch, labels=batch, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


trainer(num_hidden_layers=1)  # This is never run. It makes the libraries import what they import late.
wait()
step, figures = trainer(), {}
while wait(**figures):
    start = time.perf_counter()
    figures = {"loss": step(), "ms": 1e3 * (time.perf_counter() - start)}
