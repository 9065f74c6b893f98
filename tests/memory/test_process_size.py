"""Under a MemoryBudget, the process itself keeps to the budget. Mapped pages count."""

import pytest
from programs import run

pytestmark = pytest.mark.subprocess


def test_older_tensors_count_once_they_are_seen(tmp_path):
    run(f"""
        import safetensors.torch, torch
        from stepkit.torch import MemoryBudget
        model, unseen = torch.nn.Linear(1024, 1024, bias=False), torch.ones(16 * MiB)
        safetensors.torch.save_model(model, path := {str(tmp_path / "weights")!r})
        mapped = torch.nn.Linear(1024, 1024, bias=False)
        mapped.load_state_dict(safetensors.torch.load_file(path), assign=True)
        budget = MemoryBudget("1GiB")
        for layers, expected in (([model, mapped], 8 * MiB), ([], 0)):
            with torch.no_grad(), budget:
                [layer(torch.ones(1024)) for layer in layers]
                with torch.enable_grad():
                    torch.ones(1, requires_grad=True).exp()
            report = budget.report()
            assert report.peak_by_kind["weights"] == expected and report.peak_bytes < expected + MiB, report
            model = mapped = None
            layers.clear()
    """)


def test_long_steps_that_never_repeat_do_not_pile_up():
    run("""
        import torch
        from stepkit.torch import MemoryBudget

        weight, budget = torch.ones(1, requires_grad=True), MemoryBudget("64MiB", recompute=False)
        for length in range(1, 33):
            with budget:
                x = weight.expand(length)
                for _ in range(2500):
                    x = x.tanh()
                x.sum().backward()
            if length == 8:
                early = resident("RssAnon")
        assert resident("RssAnon") - early < 16 * MiB, (resident("RssAnon") - early) / MiB
    """)


@pytest.mark.slow
def test_weights_and_state_many_times_the_budget():
    run("""
        import torch
        from stepkit.torch import MemoryBudget

        def stack(depth):
            return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(depth)))

        def step(model, optimizer):
            optimizer.zero_grad()
            model(torch.ones(16, 1024)).sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()

        step(small := stack(1), torch.optim.Adam(small.parameters()))
        empty = resident()
        optimizer = torch.optim.Adam((model := stack(40)).parameters())  # 640 MiB, older than the allocator
        budget = MemoryBudget("96MiB", model, optimizer)
        for number in range(3):
            reset_resident_peak()
            with budget:
                step(model, optimizer)
        # The peak depends on how soon a thread gets its turn, so the benchmarks have the exact target.
        assert resident("VmHWM") - empty < 240 * MiB, (resident("VmHWM") - empty) / MiB
        assert all(p.isfinite().all() for p in model.parameters())
        import time
        deadline = time.time() + 20
        while resident() - empty > 120 * MiB and time.time() < deadline:
            time.sleep(0.05)
        assert resident() - empty <= 120 * MiB, (resident() - empty) / MiB
    """)


def test_a_forked_child_and_the_parent_keep_their_own_weights():
    run("""
        import copy, torch
        from stepkit.torch import MemoryBudget
        torch.set_num_threads(1)
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(12)))
        for p in (reference := copy.deepcopy(model)).parameters():
            p.data = torch.from_numpy(p.detach().numpy().copy())
        budget = MemoryBudget("6MiB", model)

        def is_same():
            with torch.no_grad():
                return all(map(torch.equal, model.parameters(), reference.parameters()))

        for _ in range(3):
            with budget, torch.no_grad():
                output = model(torch.ones(512))
                if (child := os.fork()) == 0:
                    os._exit(not (is_same() and torch.equal(model(torch.ones(512)), output)))
            with torch.no_grad():
                assert torch.equal(output, torch.nn.Sequential.forward(reference, torch.ones(512)))
                torch._foreach_add_([*model.parameters(), *reference.parameters()], 0.01)
            assert os.waitpid(child, 0)[1] == 0 and is_same()
    """)


@pytest.mark.slow
def test_holes_in_the_heap_cost_nothing():
    """Trimming the heap takes time in proportion to its holes."""
    run("""
        import ctypes, torch
        from stepkit.torch import MemoryBudget
        from torch import nn
        model = nn.Sequential(*(m for _ in range(12) for m in (nn.Linear(256, 256), nn.Tanh())))
        budget = MemoryBudget("16MiB")

        def step():
            with budget:
                model(torch.ones(2048, 256)).sum().backward()

        blocks = [bytearray(20_000) for _ in range(4000)]
        for _ in range(4):
            step()
        del blocks[::2]  # 40 MB of holes, which a trim would give back
        before = resident()
        for _ in range(4):
            step()
        assert budget.report().moved_bytes > 8 * MiB and resident() > before - 16 * MiB
    """)


@pytest.mark.large
def test_an_exact_budget_refuses_a_large_vocabulary_at_once():
    run("""
        import torch, transformers
        from stepkit.torch import MemoryBudget
        sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=49_000, **sizes))
        tokens = torch.randint(49_000, (4, 512))
        try:
            with MemoryBudget("400MiB", model, exact=True):
                model(tokens, labels=tokens).loss.backward()
            raise AssertionError
        except stepkit.swap.BudgetError as error:
            assert "[4, 512, 49000]: the logits, from layer lm_head" in str(error)
            assert "exact=False" in str(error)
    """)


@pytest.mark.large
@pytest.mark.hub
def test_smollm2_in_trainer_takes_the_budget_and_the_interpreter(tmp_path):
    run(f"""
        import torch
        from transformers import LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
        from stepkit.torch import MemoryBudget

        class Within(TrainerCallback):
            def on_train_begin(self, args, state, control, model, optimizer, **others):
                # A processor without bfloat16 makes the head's gradient in float32 first, and needs 217 MiB.
                self.budget = MemoryBudget("224MiB", model, optimizer)

            def on_step_begin(self, *arguments, **others):
                reset_resident_peak()
                self.budget.start()

            def on_step_end(self, *arguments, **others):
                self.budget.stop()
                peaks.append((self.budget.report().peak_bytes, resident("VmHWM") - interpreter))

        interpreter, peaks = resident(), []
        model = LlamaForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16)
        rows = [dict(input_ids=tokens, labels=tokens) for tokens in torch.randint(49_000, (3, 8))]
        options = dict(per_device_train_batch_size=1, max_steps=3, save_strategy="no", use_cpu=True)
        arguments = TrainingArguments({str(tmp_path)!r}, **options)
        Trainer(model, arguments, train_dataset=rows, callbacks=[Within()]).train()
        counted, grown = peaks[-1]
        assert counted <= 224 * MiB, peaks
        # What Trainer and the kernels load varies with the processor, and the peak with the machine's load.
        assert grown < 512 * MiB, peaks  # the training state alone is 1,026 MiB
    """)
