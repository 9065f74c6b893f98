"""Under `stepkit run` a model larger than the budget is built, loaded and moved within the budget."""

import gc
import re
from unittest import mock

import pytest
import torch
from same_bits import digest
from script_runs import as_plain, write
from swap_tiers import is_on_host
from torch import nn

from stepkit.torch._budget import script

MiB = 2**20
# The libraries' code and buffers are not tensors, so a small model uses them before the count starts.
MEASURED = """
    def begin_count():
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
        return resident("VmRSS")

    def train(model, optimizer, batch):
        for _ in range(2):
            batch(model).backward()
            optimizer.step()
            optimizer.zero_grad()
"""


def growth_of(done):
    return int(re.search(r"grew by (\d+)", done.stdout)[1])


@pytest.mark.subprocess
def test_building_converting_saving_and_resuming_stay_within_the_budget(tmp_path):
    write(
        tmp_path,
        MEASURED
        + """
    from safetensors.torch import load_file, save_file

    def job(depth):
        def build():
            model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(depth))).double()
            return model, torch.optim.SGD(model.parameters(), momentum=0.9)

        batch = lambda model: model(torch.ones(512).double()).sum()
        model, optimizer = build()
        train(model, optimizer, batch)
        torch.save(optimizer.state_dict(), "optimizer.pt")
        save_file(model.state_dict(), "model.safetensors")
        model, optimizer = build()
        model.load_state_dict(load_file("model.safetensors"))
        optimizer.load_state_dict(torch.load("optimizer.pt"))
        train(model, optimizer, batch)
        show(model)

    job(1)
    before = begin_count()
    job(96)
    print("grew by", resident("VmHWM") - before)
    """,
    )
    # Weights, gradients and state take 576 MiB. The margin is for the thread that drops mapped pages.
    assert growth_of(as_plain(tmp_path, "48MiB", "train.py")) < 192 * MiB


@pytest.mark.subprocess
def test_a_load_stays_within_the_budget_when_other_threads_get_no_core(tmp_path):
    write(
        tmp_path,
        MEASURED
        + """
    from safetensors.torch import load_file, save_file

    torch.set_num_threads(1)
    for depth in (1, 96):
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(depth))).double()
        save_file(model.state_dict(), f"model{depth}")
        core = {min(os.sched_getaffinity(0))}
        for thread in map(int, os.listdir("/proc/self/task")):
            os.sched_setaffinity(thread, core)
            if thread != os.getpid():
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        before = begin_count()
        model.load_state_dict(load_file(f"model{depth}"))
    print("grew by", resident("VmHWM") - before)
    model(torch.ones(512).double()).sum().backward()
    show(model)
    """,
    )
    # The checkpoint and the weights take 192 MiB each.
    assert growth_of(as_plain(tmp_path, "48MiB", "train.py")) < 48 * MiB


@pytest.mark.subprocess
@pytest.mark.slow
@pytest.mark.parametrize("origin", ["mapped", "forked"])
def test_a_resume_over_copy_on_write_weights_stays_within_the_budget(tmp_path, origin):
    write(
        tmp_path,
        MEASURED
        + """
    from safetensors.torch import load_file, save_file

    def job(depth):
        build = lambda: nn.Sequential(*(nn.Linear(512, 512) for _ in range(depth)))
        for name in ("base", "resumed"):
            save_file(build().state_dict(), name)
        before, model = begin_count(), build()
        if sys.argv[1] == "mapped":
            model.load_state_dict(load_file("base"), assign=True)
        elif not os.fork():
            os._exit(0)
        alias = model[0].weight.detach()
        model.load_state_dict(load_file("resumed"))
        assert alias.data_ptr() == model[0].weight.data_ptr()
        print("grew by" * (depth > 1), resident("VmHWM") - before)
        return model

    job(1)
    model = job(160)
    train(model, torch.optim.SGD(model.parameters()), lambda model: model(torch.ones(512)).sum())
    show(model)
    """,
    )
    assert growth_of(as_plain(tmp_path, "32MiB", "train.py", origin)) < 100 * MiB


LIBRARIES = """
    import peft, safetensors.torch, torchao.quantization, transformers
    from transformers import BitsAndBytesConfig, TorchAoConfig
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=256, intermediate_size=1024, num_hidden_layers=8, num_attention_heads=4
    )
    if not os.path.exists("base"):
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained("base")
    torch.manual_seed(0)
    options = {
        "bitsandbytes, 4 bits": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        "bitsandbytes, 8 bits": BitsAndBytesConfig(load_in_8bit=True),
        "torchao": TorchAoConfig(torchao.quantization.Int8WeightOnlyConfig()),
    }
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "base", dtype=torch.float32, quantization_config=options.get(sys.argv[1]), device_map="cpu"
    )
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))
    tokens = torch.randint(256, (6, 8))

    def generate(model):
        print("weights give", model.generate(input_ids=tokens[:1], max_new_tokens=2).tolist())

    class Generates(transformers.TrainerCallback):
        def on_save(self, *args, **kwargs):
            generate(model)

    rows = [dict(input_ids=row, labels=row) for row in tokens]
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=1, max_steps=4, save_steps=2, use_cpu=True, learning_rate=0.01
    )
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Generates()]).train()
    merged = model.merge_and_unload()
    generate(merged)
    merged.save_pretrained("merged")
    saved = safetensors.torch.load_file("merged/model.safetensors")
    values = b"".join(saved[name].numpy().tobytes() for name in sorted(saved))
    print("weights saved", hashlib.sha256(values).hexdigest())
"""


@pytest.mark.slow
@pytest.mark.subprocess
@pytest.mark.parametrize("name", ["plain", "bitsandbytes, 4 bits", "bitsandbytes, 8 bits", "torchao"])
def test_lora_in_trainer_saves_generates_and_merges_as_plain(tmp_path, name):
    write(tmp_path, LIBRARIES)
    done = as_plain(tmp_path, "5MiB", "train.py", name)
    assert "stepkit: 4 steps, 6 generation calls." in done.stdout


@pytest.fixture
def gpu_script(on, monkeypatch):
    """Gives a function that starts to follow this process, as `stepkit run` does, with a GPU's budget."""
    budgets = []

    def follow(size):
        gc.collect()
        budget = script.ScriptBudget(on.level() + size, None, lambda is_new_fork: None)
        if on.tier.emulated:  # its tensors are the CPU's
            monkeypatch.setattr(script, "CpuLoading", lambda *arguments: None)
            budget._gpu_index, budget._device = lambda device: 0, 0
        budgets.append(budget)
        budget.attach()
        return budget

    yield follow
    for budget in budgets:
        budget.finish(failed=False)
        budget.close()
        budget._lasting_hooks.remove(has_failed=True)


def built_there(device):
    with torch.device(device):
        return nn.Sequential(*(nn.Linear(256, 256) for _ in range(40)))


def moved_there(device):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(40)))
    model.to_empty(device=device)
    for layer in model:
        layer.reset_parameters()
    return model


@pytest.mark.parametrize("tier", [pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
@pytest.mark.parametrize("build", [built_there, moved_there])
def test_on_a_gpu_weights_leave_as_later_ones_arrive(on, gpu_script, build):
    def train():
        torch.manual_seed(0)
        optimizer = torch.optim.SGD((model := build(on.name)).parameters())
        loading_peak, left = peak(), sum(map(is_on_host, model.parameters()))
        for _ in range(3):
            model(torch.ones(256, device=on.name)).sum().backward()
            optimizer.step()
        return list(map(digest, model.parameters())), loading_peak, left

    peak = on.watch_peak()
    expected, _, _ = train()
    budget, peak = gpu_script(3 * MiB), on.watch_peak()
    results, loading_peak, left = train()
    assert (results, left > 20) == (expected, True)
    assert loading_peak <= budget._budget + 4 * 256 * 257


@pytest.mark.parametrize("tier", [pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
def test_on_a_gpu_weights_that_get_new_data_between_steps_leave_too(on, gpu_script):
    def train():
        torch.manual_seed(0)
        optimizer = torch.optim.SGD((model := built_there(on.name)).parameters(), foreach=False)
        for _ in range(3):
            model(torch.ones(256, device=on.name)).sum().backward()
            optimizer.step()
            peak = on.watch_peak()
            for p in model.parameters():
                p.data = 0.9 * p.data
        return peak(), list(map(digest, model.parameters()))

    _, expected = train()
    budget = gpu_script(3 * MiB)
    peak, results = train()
    assert results == expected
    assert peak <= budget._budget


def by_torch(file):
    torch.save(built_there("cpu").state_dict(), file)
    return lambda: torch.load(file, map_location="cuda:0")


def by_safetensors(file):
    import safetensors.torch

    safetensors.torch.save_file(built_there("cpu").state_dict(), file)
    return lambda: safetensors.torch.load_file(file, device=0)


@pytest.mark.parametrize("tier", [pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
@pytest.mark.parametrize("save", [by_torch, by_safetensors])
def test_a_checkpoint_that_is_loaded_onto_a_gpu_stays_on_the_host(on, gpu_script, tmp_path, save):
    torch.manual_seed(0)
    load = save(tmp_path / "checkpoint")
    torch.manual_seed(0)
    expected = {name: digest(each) for name, each in built_there("cpu").state_dict().items()}
    budget, peak = gpu_script(3 * MiB), on.watch_peak()
    # PyTorch could put nothing on the emulator's GPU, so that has had its share.
    ballast = torch.empty(MiB * on.tier.emulated, dtype=torch.uint8, device=on.name)
    state = load()
    assert sum(map(is_on_host, state.values())) > 30  # On a card, the small biases find room.
    assert {each.device for each in state.values()} == {ballast.device}
    model = built_there("cpu").to(on.name)
    model.load_state_dict(state)
    assert peak() <= budget._budget + MiB
    assert {name: digest(each) for name, each in model.state_dict().items()} == expected


def by_transformers(folder, config, device):
    import transformers

    return transformers.LlamaModel.from_pretrained(folder, dtype=torch.float32, device_map=device)


def by_accelerate(folder, config, device):
    import accelerate
    import safetensors.torch
    import transformers

    with accelerate.init_empty_weights():
        model = transformers.LlamaModel(config)
    # A script imports accelerate after `stepkit run` has patched this function, but the tests do so before.
    with mock.patch("accelerate.utils.modeling.safe_load_file", safetensors.torch.load_file):
        accelerate.load_checkpoint_in_model(model, folder, device_map={"": device}, dtype=torch.float32)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("tier", [pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
@pytest.mark.parametrize("load", [by_transformers, by_accelerate])
def test_a_pretrained_model_that_is_loaded_onto_a_gpu_fits(on, gpu_script, tmp_path, monkeypatch, load):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 12, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=64, **sizes)
    model = transformers.LlamaModel(config).bfloat16()
    model.save_pretrained(tmp_path)
    expected = [digest(p.float()) for p in model.parameters()]
    del model
    # On a GPU stepkit sets it.
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", str(int(on.tier.emulated)))
    budget, peak = gpu_script(3 * MiB), on.watch_peak()
    model = load(str(tmp_path), config, on.name)
    assert peak() <= budget._budget + MiB
    assert [digest(p) for p in model.parameters()] == expected
