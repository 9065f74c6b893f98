"""Reports and errors name the memory at the peak, and end with the changes that would help."""

import gc
import html
import re
from types import SimpleNamespace

import pytest
import torch
from script_runs import named_share, python, size, write
from torch import nn

from stepkit.swap import BudgetError
from stepkit.torch import AdamW
from stepkit.torch._compat import private

MiB = 2**20
on_both = pytest.mark.parametrize(
    "tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
on_cpu = pytest.mark.parametrize("tier", ["cpu"], indirect=True)


class Greedy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient + torch.zeros(1024, 8192, device=gradient.device)[0, 0]


def stack(device):
    return nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(64, 64), nn.Tanh()))).to(device)


def budget_above(on, extra, *state, **options):
    gc.collect()
    return on.budget(on.level() + extra, *state, link=None, **options)


def advice_of(text):
    return re.findall(r"(\S.*)\. That would save about (.*B)\.$", str(text), re.M)


@on_both
def test_a_function_s_temporary_is_named_in_every_step(on):
    model, batch = stack(on.name), torch.ones(256, 64, device=on.name)
    budget = budget_above(on, 100 * MiB, model)
    for _ in range(8):
        on.watch_peak()
        with budget:
            Greedy.apply(model(batch)).sum().backward()
        temporaries = budget.report().peak_by_temporary
        assert temporaries["result of zeros in GreedyBackward: float32 [1024, 8192]"] == 32 * MiB
    assert "GreedyBackward" in str(budget.report())


@on_cpu
def test_temporaries_inside_a_call_and_a_node_are_named_with_layer_and_shape(on):
    model = nn.Sequential(nn.Linear(8, 4096), nn.LogSoftmax(-1))
    with (budget := budget_above(on, 200 * MiB, model)):
        model(torch.ones(1024, 8)).square().sum().backward()
    report = budget.report()
    label, largest = next(
        (label, size) for label, size in report.peak_by_temporary.items() if "Backward" in label
    )
    assert re.fullmatch(r"temporaries of PowBackward0: float32 \[1024, 4096\]", label)
    assert largest >= 32 * MiB
    assert (
        0.99 * report.peak_by_kind["other"]
        <= sum(report.peak_by_temporary.values())
        <= report.peak_by_kind["other"]
    )


@on_both
def test_a_data_set_is_named_and_advice_that_was_followed_is_not_given(on):
    optimizer = torch.optim.Adam((model := stack(on.name)).parameters())
    budget = budget_above(on, 40 * MiB, model, optimizer)
    images = torch.ones(59 * 4096, 64, device=on.name)
    with pytest.raises(BudgetError) as refusal, budget:
        model(images[:8]).sum().backward()
    assert "59.0 MiB, a tensor, float32 [241664, 64]" in str(refusal.value)
    assert advice_of(refusal.value)[0][0].startswith("Free a tensor, float32")
    assert not re.search("model=|optimizer=|exact=|0.weight", str(refusal.value))


@on_both
@pytest.mark.parametrize("lengths_vary", [False, True])
def test_results_that_pile_up_are_blamed_and_not_the_batch(on, lengths_vary):
    model, batch, results = stack(on.name), torch.ones(1024, 64, device=on.name), []
    budget = budget_above(on, 24 * MiB, model)

    def predict(calls):
        for _ in range(calls):
            with budget, torch.no_grad():
                result = model(batch)
            results.append(result[: 1024 - lengths_vary * len(results)].repeat(2, 1))

    predict(40)
    report = str(budget.report())
    with pytest.raises(BudgetError) as refusal:
        predict(40)
    advice = "Free the tensors that" if lengths_vary else r"Free the \d+ tensors, each float32 \[2048, 64\]"
    for text in (report, refusal.value):
        assert [bool(re.match(advice, change)) for change, _ in advice_of(text)] == [True], str(text)


@pytest.mark.subprocess
def test_a_batch_that_is_a_slice_is_not_blamed_for_its_data_set(tmp_path):
    write(
        tmp_path,
        """
        from stepkit.torch import MemoryBudget
        model, images = stack(), torch.ones(16384, 256)
        with MemoryBudget("8MiB", model):
            model(images[:8]).sum().backward()
        """,
    )
    error = python(tmp_path, "train.py").stderr
    assert "16.0 MiB, `images`, float32 [16384, 256]" in error
    assert [text[:13] for text, _ in advice_of(error)] == ["Free `images`"]


def test_naming_the_nodes_above_an_unbind_does_not_list_all_its_parts_for_each():
    class Unbind:
        listings = 0

        @property
        def _input_metadata(self):
            self.listings += 1
            return ()

    below = Unbind()
    for place in range(1000):
        private.gradient_layouts(SimpleNamespace(next_functions=[(below, place)]))
    assert 0 < below.listings < 50


@on_cpu
def test_a_report_ends_with_the_change_that_saves_most(on):
    def advice(rows, make_optimizer, is_given):
        optimizer = make_optimizer((model := nn.Linear(2048, 2048)).parameters())
        budget = budget_above(on, 1000 * MiB, *[model, optimizer] * is_given)
        for _ in range(2):
            with budget:
                model(torch.ones(rows)).tanh().sum().backward()
                optimizer.step()
        text, saving = advice_of(budget.report())[0]
        assert str(budget.report()).endswith("B.")
        return text, size(saving) / MiB

    text, saving = advice((2, 2048), AdamW, False)
    assert (bool(re.match("Pass (model|optimizer)=", text)), saving) == (True, pytest.approx(32, rel=0.01))
    assert advice((2, 2048), AdamW, True) == (
        "Use stepkit's AdamW with state_bits=8",
        pytest.approx(24, rel=0.01),
    )
    assert advice((4096, 2048), lambda each: AdamW(each, state_bits=8), True)[0].startswith("Halve the batch")
    assert advice((1, 4096, 2048), torch.optim.SGD, True)[0].startswith("Use inputs of half the length")


@on_cpu
def test_two_models_are_named_alike_and_a_notebook_shows_the_page(on, tmp_path):
    class Generator(nn.Sequential):
        pass

    first, second = Generator(nn.Linear(64, 64)), stack("cpu")
    with (budget := budget_above(on, 100 * MiB)):
        second(first(torch.ones(512, 64))).sum().backward()
    report = budget.report()
    assert {name.partition(".")[0] for name in report.peak_by_layer} == {"Generator", "Sequential"}
    report.save(page := tmp_path / "memory.html")
    assert html.unescape(re.search('srcdoc="(.*?)"', report._repr_html_(), re.S)[1]) == page.read_text()


JOBS = {
    "a diffusion UNet": """
        import diffusers
        blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"]}
        blocks["up_block_types"] = ["AttnUpBlock2D", "UpBlock2D"]
        model = diffusers.UNet2DModel(16, block_out_channels=(32, 64), layers_per_block=1, **blocks)
        loss = lambda x: nn.functional.mse_loss(model(x, 3).sample, x)
        images = torch.randn(16, 3, 16, 16)
    """,
    "a compiled model": """
        model = stack()
        compiled = torch.compile(model, backend="aot_eager")
        loss = lambda x: compiled(x).square().mean()
        images = torch.randn(1024, 256)
    """,
}
LOOP = """
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(4):
            loss(images).backward()
            optimizer.step()
            optimizer.zero_grad()
        show(model)
"""


@pytest.mark.slow
@pytest.mark.subprocess
@pytest.mark.parametrize("name", JOBS)
def test_nine_tenths_of_a_script_s_peak_have_a_name(tmp_path, name):
    write(tmp_path, JOBS[name].rstrip() + LOOP)
    runs = [python(tmp_path, "-m", "stepkit", "run", *each, "train.py") for each in ([], ["--budget=18MiB"])]
    assert [named_share(done.stdout) >= 0.9 for done in runs] == [True, True], runs
    assert name != "a compiled model" or "`images`, float32 [1024, 256]" in runs[1].stdout
    assert name == "a compiled model" or len({done.stdout.partition("\n")[0] for done in runs}) == 1


@pytest.mark.subprocess
def test_a_script_s_steps_are_its_updates_and_the_worst_one_is_reported(tmp_path):
    write(
        tmp_path,
        """
        optimizer = torch.optim.SGD((model := stack()).parameters())

        @torch.no_grad()
        def generate():
            for _ in range(5):
                model(torch.ones(256))

        for step in range(4):
            generate()
            for _ in range(2):
                model(torch.ones(600, 256)).sum().backward()
            optimizer.step()
            print("finished", step, file=sys.stderr)
        with torch.no_grad():
            model(torch.ones(int(sys.argv[1]), 256))
        """,
    )
    done = python(tmp_path, "-m", "stepkit", "run", "--budget", "6MiB", "train.py", "4096")
    assert "stepkit: 4 steps, 1 evaluation call, 20 generation calls." in done.stdout
    assert "The evaluation call that failed" in done.stdout
    assert re.search(
        r"first planned step peaked at .* of 6.00 MiB.* ms, of which \d+%.*finished 3", done.stderr, re.S
    )
    done = python(tmp_path, "-m", "stepkit", "profile", "train.py", "4")
    assert re.search(r"\n  generation .*\n  forward ", done.stdout, re.S), done.stdout
    assert re.search("calls +forward +backward +generation", done.stdout)


def wide(device):
    return nn.Sequential(*(nn.Linear(512, 512) for _ in range(16))).to(device)


@on_both
def test_a_teacher_that_was_left_out_is_named(on):
    gc.collect()
    limit, student, teacher = on.level() + 8 * MiB, wide(on.name), wide(on.name).requires_grad_(False)

    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(teacher.parameters()), teacher.parameters())

    with pytest.raises(BudgetError) as refusal, on.budget(limit, student, link=None):
        (teacher(x := torch.ones(2, 512, device=on.name)) - student(x)).sum().backward()
    assert re.match("Pass model= a list|Free .* pass model= a list", advice_of(refusal.value)[0][0])
    assert all(size(saving) < 17 * MiB for _, saving in advice_of(refusal.value))


@on_both
def test_optimizer_state_from_outside_an_update_is_not_blamed_on_the_batch(on):
    gc.collect()
    size, optimizer = on.level() + 8 * MiB, torch.optim.SGD((model := wide(on.name)).parameters())

    def step():
        with on.budget(size, model, optimizer, link=None):
            model(x := torch.ones(2, 512, device=on.name)).sum().backward()
            for p in model.parameters():
                optimizer.state[p]["before"] = p.detach().clone()
            model(x)

    with pytest.raises(BudgetError, match="optimizer state that was made outside") as refusal:
        step()
    assert [text[:25] for text, _ in advice_of(refusal.value)] == ["Make that optimizer state"]


@on_cpu
def test_a_model_that_is_called_twice_is_not_told_to_halve_its_batch(on):
    model = nn.Sequential(*(m for _ in range(16) for m in (nn.Linear(512, 512), nn.Tanh())))
    budget = budget_above(on, -8 * MiB, model)

    def steps():
        for _ in range(2):
            with budget:
                (model(torch.ones(2, 512)) - model(torch.zeros(2, 512))).sum().backward()

    with pytest.raises(BudgetError) as raised:
        steps()
    assert advice_of(raised.value)[0][0].startswith("Weights that are used twice")
    assert advice_of(budget.report())[0][0].startswith("Weights that are used twice")
    assert "Halve the batch" not in str(raised.value)
