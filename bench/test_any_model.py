"""Frozen, quantised and compiled models under a budget far below their size."""

import contextlib
import functools
import os
import socket
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from costs import at_most, cell, compare
from recompute_models import blocks_of, checkpointing
from steps import MiB, Steps, budget_above
from swap_models import CausalLoss
from workers import Growth, figures_at_wait, go_on

import stepkit
from stepkit.torch import MemoryBudget

BUDGET = 128 * MiB
SIZES = {"vocab_size": 2048, "hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12}
LARGEST_TENSOR = 4 * 2048 * 768
TURNS = 3


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, pytestconfig):
    """A Llama of 8 times the budget, in float32."""
    if pytestconfig.option.device != "cpu":
        pytest.skip("for the CPU")
    folder = tmp_path_factory.mktemp("llama")
    hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, num_hidden_layers=38)).save_pretrained(folder)
    assert (folder / "model.safetensors").stat().st_size >= 8 * BUDGET
    return folder


class Finetune(subprocess.Popen):
    """Runs finetune_lora.py. Its growth is from after its imports."""

    def __init__(self, budget, *arguments, **variables):
        launcher = ["-m", "stepkit", "run", "--budget", str(budget)] if budget else []
        script = Path(__file__).with_name("finetune_lora.py")
        command = [sys.executable, *launcher, script, *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        super().__init__(command, text=True, env=os.environ | variables, **pipes)
        self.steps = []

    def load(self, *other_ranks):
        figures_at_wait(self)
        for each in (self, *other_ranks):
            each.growth = Growth(each.pid)
        go_on(self)
        return self

    def step(self):
        self.growth.read()
        self.steps.append(go_on(self))

    def __exit__(self, *error):
        self.communicate()


def test_lora_on_a_checkpoint_of_8_times_the_budget(show, checkpoint, tmp_path):
    source = Path(__file__).with_name("through_disk.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", shim := tmp_path / "through_disk.so"], check=True)
    with contextlib.ExitStack() as stack:
        ways = {
            "checkpointing, all in memory": (None, "checkpointing"),
            "the budget": (BUDGET,),
            "the budget, through the disk": (BUDGET,),
        }
        runs = {}
        for way, (budget, *options) in ways.items():
            variables = {"LD_PRELOAD": str(shim)} if "disk" in way else {}
            runs[way] = stack.enter_context(Finetune(budget, checkpoint, 2048, *options, **variables)).load()
        for _ in range(1 + TURNS):
            for run in runs.values():
                run.step()
        growth = {way: run.growth.read() for way, run in runs.items()}
    peer, most = runs["checkpointing, all in memory"], 1.1 * BUDGET + LARGEST_TENSOR
    for way, run in runs.items():
        assert [step["loss"] for step in run.steps] == [step["loss"] for step in peer.steps]
        ratios = [own["ms"] / theirs["ms"] for own, theirs in zip(run.steps, peer.steps, strict=True)][1:]
        targets = {"1.15x": statistics.median(ratios) <= 1.15, f"{most / MiB:.0f} MiB": growth[way] <= most}
        show(
            f"LoRA on 1 GiB of weights and 2,048 tokens, {way}: {run.steps[-1]['ms'] / 1e3:.1f} s, "
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}); with loading, the "
            f"process grows by {growth[way] / MiB:.0f} MiB",
            targets if way == "the budget" else {},
        )


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_same_in_4_bits_in_half_of_its_size(show, checkpoint, ranks):
    # Half a byte for each weight of the blocks, and a scale for every 64. The embeddings stay in float32.
    blocks = (checkpoint / "model.safetensors").stat().st_size // 4 - LARGEST_TENSOR // 2
    size = blocks // 2 + blocks // 16 + 2 * LARGEST_TENSOR
    with socket.create_server(("127.0.0.1", 0)) as server:
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    places = [job | {"RANK": str(rank), "OMP_NUM_THREADS": "1"} for rank in range(2)] if ranks > 1 else [{}]
    with contextlib.ExitStack() as stack:
        runs = [Finetune(size // 2, checkpoint, 32, "4bit", **place) for place in places]
        for run in reversed(runs):
            stack.enter_context(run)
        runs[0].load(*runs[1:])
        for _ in range(1 + TURNS):
            runs[0].step()
        growth = max(run.growth.read() for run in runs)
    show(
        f"the same in 4 bits, {size / MiB:.0f} MiB, on 32 tokens and {ranks} ranks, within "
        f"{size / 2 / MiB:.0f} MiB: {runs[0].steps[-1]['ms'] / 1e3:.1f} s; with loading, a process grows by "
        f"{growth / MiB:.0f} MiB",
        {"trains": all(run.returncode == 0 for run in runs)},
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_model_compiled_whole_against_blocks_compiled_by_hand(show, device, seconds):
    if device != "cpu":
        pytest.skip("for the CPU")
    stepkit.use_virtual_memory()

    def gpt():
        config = hf.GPT2Config(vocab_size=65, n_embd=256, n_head=4, n_layer=6, attn_pdrop=0)
        return CausalLoss(hf.GPT2LMHeadModel(config)), torch.randint(65, (8, 256))

    def by_hand(tokens):
        with contextlib.ExitStack() as undo:
            for block, forward in zip(steps.blocks, compiled_blocks, strict=True):
                block.forward = forward
                undo.callback(delattr, block, "forward")
            return steps.model(tokens)

    steps = Steps(gpt)
    compiled_blocks = [torch.compile(block.forward) for block in steps.blocks]
    unbudgeted = steps.add("blocks compiled by hand, no budget", call=by_hand, warm_up=2)
    with (roomy := budget_above(2 * unbudgeted)):
        by_hand(steps.batch).backward()
    size = int(1.05 * (roomy.report().min_budget - (roomy.report().budget - 2 * unbudgeted)))
    for way, call in {
        "blocks compiled by hand": by_hand,
        "compiled whole": torch.compile(steps.model),
    }.items():
        budget = budget_above(size)
        steps.add(way, lambda budget=budget: budget, call=call, warm_up=2)
    ratio = steps.compare(seconds).ratio("compiled whole", "blocks compiled by hand")
    peak = steps.peaks["compiled whole"]
    show(
        f"GPT-2 of 6 layers, which takes {unbudgeted / MiB:.0f} MiB, within {size / MiB:.0f}, just above the "
        f"least for blocks compiled by hand: compiled whole it peaks at {peak / MiB:.0f}, and takes "
        f"{cell(ratio)} of their time",
        {"fits": peak <= size, "1.1x": at_most(ratio, 1.1)},
    )


def test_swap_llama_8b_with_lora_in_8_gb(show, device):
    if device == "cpu":
        pytest.skip("for a GPU")
    peft = pytest.importorskip("peft")
    sizes = {"hidden_size": 4096, "intermediate_size": 14_336, "num_attention_heads": 32}
    config = hf.LlamaConfig(**sizes, vocab_size=128_256, num_key_value_heads=8, max_position_embeddings=8192)
    with torch.device(device):
        base = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    lora = peft.LoraConfig(r=16, target_modules="all-linear")
    model = CausalLoss(peft.get_peft_model(base, lora, autocast_adapter_dtype=False))
    batch = torch.randint(config.vocab_size, (1, 8192), device=device)

    def step(block):
        torch.cuda.reset_peak_memory_stats(device)
        with block():
            model(batch).backward()
        torch.cuda.synchronize(device)

    # The budget moves the weights, so the two ways cannot take turns.
    def median_ms(block):
        for _ in range(2):
            step(block)
        return compare({"step": functools.partial(step, block)}, 0).median("step")

    theirs = median_ms(lambda: checkpointing(blocks_of(model)))
    budget = MemoryBudget("8GB", model, device=device, exact=False)
    ours, peak = median_ms(lambda: budget), torch.cuda.max_memory_allocated(device)
    show(
        f"Llama-8B with LoRA on 8,192 tokens: {ours:.0f} ms at {peak / 1e9:.1f} GB, against {theirs:.0f} ms "
        "with checkpointing and all weights on the card",
        {"8 GB": peak <= 8e9, "90% of the speed": theirs / ours >= 0.9},
    )
