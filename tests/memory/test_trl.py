"""TRL's trainers, unmodified, under `stepkit run`."""

import re
import subprocess
import sys

import pytest
from script_runs import named_share

pytestmark = [pytest.mark.subprocess, pytest.mark.hub]
SCRIPT = """
import hashlib, sys
import datasets, peft, torch, transformers, trl

tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
texts = [" ".join(f"word{(7 * i + j) % 97}" for j in range(int(sys.argv[1]))) for i in range(4)]
options = {"output_dir": "out", "max_steps": 2, "report_to": [], "save_strategy": "no", "use_cpu": True}
options |= {"bf16": False, "disable_tqdm": True, "per_device_train_batch_size": 2}
trainers = {
    "SFT": ([{"text": text} for text in texts], {}, {}),
    "DPO": ([{"prompt": "Say", "chosen": text, "rejected": text[::-1][:40]} for text in texts], {}, {}),
    "GRPO": (
        [{"prompt": text} for text in texts],
        {"num_generations": 2, "max_completion_length": 8},
        {"reward_funcs": lambda completions, **_: [float(len(each)) for each in completions]},
    ),
}
for name in sys.argv[2:] or trainers:
    rows, settings, arguments = trainers[name]
    transformers.set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    getattr(trl, f"{name}Trainer")(
        model,
        args=getattr(trl, f"{name}Config")(**options, **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(target_modules=["q_proj", "v_proj"]),
        **arguments,
    ).train()
    weights = torch.cat([p.detach().flatten() for p in model.parameters()])
    print("weights give", hashlib.sha256(weights.numpy()).hexdigest())
    del model, weights
"""


def run(folder, *command):
    (folder / "train.py").write_text(SCRIPT)
    return subprocess.run([sys.executable, *command], cwd=folder, capture_output=True, text=True, timeout=600)


def test_sft_dpo_and_grpo_give_the_plain_weights(tmp_path):
    plain = run(tmp_path, "train.py", "4")
    assert len(expected := re.findall("weights give .*", plain.stdout)) == 3, plain.stderr
    ours = run(tmp_path, "-m", "stepkit", "run", "--budget", "128MiB", "train.py", "4")
    assert (ours.returncode, re.findall("weights give .*", ours.stdout)) == (0, expected), ours.stderr


@pytest.mark.parametrize("name", ["SFT", "GRPO"])
def test_nine_tenths_of_the_peak_have_a_name(tmp_path, name):
    done = run(tmp_path, "-m", "stepkit", "run", "train.py", "20", name)
    assert named_share(done.stdout) >= 0.9, done.stdout
    assert re.search(r"stepkit: 2 steps" + (r"\." if name == "SFT" else r", \d+ generation"), done.stdout)


def test_its_own_loss_is_named_where_that_sets_the_least_budget(tmp_path):
    done = run(tmp_path, "-m", "stepkit", "run", "--budget", "64MiB", "train.py", "40")
    assert re.search("BudgetError.*TRL's own fused loss.*compute_loss_func", done.stderr, re.S), done.stderr
    assert "TRL's own fused loss" in done.stdout
