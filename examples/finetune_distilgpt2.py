"""Fine-tunes distilgpt2 within a third of the memory that its weights, gradients and AdamW state take."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from stepkit.torch import SwapScheduler, guarded_step

MODEL = "distilbert/distilgpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file (default: Python's help topics)")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=128, help="in a step (default: 128)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    if len(tokens) < 2 * options.tokens:
        parser.error(f"the text has {len(tokens)} tokens; expected at least {2 * options.tokens}")
    windows = tokens[: len(tokens) // options.tokens * options.tokens].view(-1, 1, options.tokens)

    # The model is built on the CPU. On a GPU, the scheduler moves it there a layer at a time.
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    state_bytes = 4 * sum(p.nbytes for p in model.parameters())
    scheduler = SwapScheduler(state_bytes // 3, model, optimizer, device=options.device)
    print(f"Weights, gradients and AdamW's state take {state_bytes >> 20} MiB.")

    def loss_on(window: torch.Tensor) -> Any:
        window = window.to(options.device)
        return model(input_ids=window, labels=window, use_cache=False).loss

    def validate() -> None:
        model.eval()
        with torch.no_grad(), scheduler:
            print(f"validation loss {loss_on(windows[0]):.3f}")
        model.train()

    torch.manual_seed(0)
    validate()
    for step in range(1, options.steps + 1):
        with scheduler:
            optimizer.zero_grad()
            loss = loss_on(windows[torch.randint(1, len(windows), ())])
            loss.backward()
            guarded_step(optimizer, max_norm=1.0)
        print(f"step {step}: loss {loss.item():.3f}")
    if options.steps > 0:
        print(scheduler.report())
    validate()


if __name__ == "__main__":
    main()
