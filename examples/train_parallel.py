"""Trains the demo's transformer on several processes. Every mode sees the same samples.

torchrun --standalone --nproc-per-node 2 examples/train_parallel.py --mode 1
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from text_data import CONTEXT, random_windows, read_text
from tiny_transformer import TinyTransformer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import stepkit
from stepkit.distributed import QuantizedAllReduce, mean_metrics
from stepkit.torch import BlockMomentumOptimizer, DataParallelOptimizer, guarded_step, quantized_hook

MODES = ("32", "16", "8", "4", "2", "1", "block", "hook")
BATCH = 8  # on each rank
LEARNING_RATE = 3e-3
MAX_NORM = 1.0
HOOK_DAMPING = 0.5  # what DataParallelOptimizer picks at 1 bit; a hook cannot see Adam's momentum
STEPS_IN_BLOCK = 4
WARM_UP = 0.1  # of the run: the rate rises, and the optimizers exchange in full precision
REPORTS = 4


def distribute(
    model: nn.Module, mode: str, steps: int, beta1: float
) -> tuple[nn.Module, torch.optim.Optimizer]:
    adam = torch.optim.AdamW(model.parameters(), LEARNING_RATE, (beta1, 0.999), fused=True)
    if mode == "hook":
        ddp = DistributedDataParallel(model)
        ddp.register_comm_hook(QuantizedAllReduce(bits=1, damping=HOOK_DAMPING), quantized_hook)
        return ddp, adam
    ranks = dist.get_world_size()
    warm_up = WARM_UP * steps * BATCH * ranks
    optimizer: BlockMomentumOptimizer | DataParallelOptimizer
    if mode == "block":
        # Adam has momentum already, so these settings only average the ranks' weights.
        optimizer = BlockMomentumOptimizer(
            adam,
            STEPS_IN_BLOCK * BATCH * ranks,
            block_momentum=0,
            block_lr=1 / ranks,
            reset_momentum=False,
            distributed_after=warm_up,
        )
    else:
        optimizer = DataParallelOptimizer(adam, bits=int(mode), distributed_after=warm_up)
    optimizer.samples = BATCH
    return model, optimizer


@torch.no_grad()
def validate(model: nn.Module, held_out: Tensor) -> float:
    """Each rank takes its share of the windows."""
    windows = held_out.unfold(0, CONTEXT + 1, CONTEXT)[:512][dist.get_rank() :: dist.get_world_size()]
    return mean_metrics({"loss": model(windows.long())} if len(windows) else {}, len(windows))["loss"]


def train(text: Tensor, mode: str, steps: int, seed: int, beta1: float) -> None:
    training, held_out = text.tensor_split([len(text) * 9 // 10])
    torch.manual_seed(seed)
    model = TinyTransformer(CONTEXT).to(text.device)
    learner, optimizer = distribute(model, mode, steps, beta1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (WARM_UP * steps), (1 - step / steps) / (1 - WARM_UP), 1)
    )
    start = time.perf_counter()
    for step in range(1, steps + 1):
        batches = random_windows(training, BATCH * dist.get_world_size()).view(-1, BATCH, CONTEXT + 1)
        optimizer.zero_grad()
        learner(batches[dist.get_rank()]).backward()
        guarded_step(optimizer, MAX_NORM)
        schedule.step()
        if step * REPORTS // steps > (step - 1) * REPORTS // steps:
            if isinstance(optimizer, BlockMomentumOptimizer):
                optimizer.synchronize()
            loss = validate(model, held_out)
            if dist.get_rank() == 0:
                print(f"step {step:>5}: validation loss {loss:.4f} after {time.perf_counter() - start:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="a text file (default: Python's own help topics)")
    parser.add_argument(
        "--mode",
        choices=MODES,
        nargs="+",
        default=["1"],
        help="bits a value, block momentum, or DDP with the 1-bit hook (default: 1)",
    )
    parser.add_argument(
        "--steps", type=int, default=1600, help="(default: 1600, four passes over the default text)"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--beta1", type=float, default=0.9, help="AdamW's first beta (default: 0.9)")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}; expected at least 1")
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun, as in: torchrun --standalone --nproc-per-node 2 ...")
    text = read_text(parser, options.text)

    has_cards = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) and stepkit.cuda_available()
    if has_cards:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_cards else "gloo")
    for mode in options.mode:
        if dist.get_rank() == 0:
            print(f"Mode {mode}, on {dist.get_world_size()} ranks")
        train(text.cuda() if has_cards else text, mode, options.steps, options.seed, options.beta1)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
