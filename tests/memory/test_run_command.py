"""`stepkit run`, on scripts that know nothing of stepkit."""

import re
import textwrap

import pytest
from script_runs import COMMON, python

from stepkit.swap import Trace
from stepkit.swap._sizes import parse_size
from stepkit.torch._compat import private

pytestmark = pytest.mark.subprocess

SCRIPTS = {
    "plain": """
        from torch.utils.checkpoint import checkpoint
        teacher, folds = stack().requires_grad_(False), [stack(), stack()]
        while folds:
            model = folds.pop()
            optimizer = torch.optim.AdamW(model.parameters())
            for step in range(4):
                for _ in range(2):
                    x = torch.randn(300 + 20 * step, 256, requires_grad=True)
                    hidden = checkpoint(model[:4], x, use_reentrant=False)
                    nn.MSELoss()(model[4:](hidden), teacher(x)).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()
                with torch.no_grad():
                    print("weights give", [model(x).sum().item() for _ in range(2)])
            show(model)
    """,
    "unusual": """
        import copy, warnings
        warnings.simplefilter("ignore")

        def train(model, optimizer):
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.randn(300, 256)).square().mean().backward()
                optimizer.step()

        # State that is loaded, and a copy of the model, are in memory before anything uses them.
        model = stack()
        optimizer = torch.optim.Adam(model.parameters())
        for p in model.parameters():
            moments = dict(exp_avg=p.detach() / 9, exp_avg_sq=p.detach() ** 2)
            optimizer.state[p] = dict(step=torch.tensor(1.0), **moments)
        train(model, optimizer)
        copies = [copy.deepcopy(model) for _ in range(3)]
        train(model, optimizer)
        for _ in range(2):
            with torch.no_grad():
                model(torch.ones(256)), torch.vmap(model)(torch.ones(2, 256))
            for p in model.parameters():
                p.detach().numpy()[::2] *= 0.5  # no version counter sees it
        train(model, optimizer)
        print("weights give", torch.jit.trace(model, torch.ones(256))(torch.ones(256)).sum().item())
        show(model)
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        (small := nn.Linear(256, 256))(torch.ones(256))
        del model, optimizer, copies, p
        train(nn.parallel.DistributedDataParallel(small), torch.optim.SGD(small.parameters()))
        show(small)
        torch.distributed.destroy_process_group()
    """,
    "Trainer": """
        from transformers import Trainer, TrainingArguments

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = stack()

            def forward(self, x, labels):
                return {"loss": (self.body(x) - labels).square().mean()}

        rows = [dict(x=x, labels=-x) for x in torch.randn(12, 200, 256).numpy()]
        arguments = TrainingArguments(
            "out", per_device_train_batch_size=2, per_device_eval_batch_size=1, max_steps=5, use_cpu=True,
            eval_strategy="steps", eval_steps=2, save_steps=2, dataloader_num_workers=1,
            prediction_loss_only=True,
        )
        Trainer(model := Model(), arguments, train_dataset=rows, eval_dataset=rows[:2]).train()
        show(model)
    """,
    "Lightning": """
        import lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.first, self.second = stack(), nn.Linear(256, 1)

            def training_step(self, batch):
                return self.second(self.first(batch)).square().mean()

            validation_step = training_step

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        loader = torch.utils.data.DataLoader(torch.randn(3, 400, 256).numpy())
        trainer = lightning.Trainer(
            max_epochs=2, accelerator="cpu", logger=False, gradient_clip_val=1, num_sanity_val_steps=0,
            enable_progress_bar=False,
        )
        trainer.fit(model := Model(), loader, loader)
        show(model)
    """,
}


OWN_BUDGET = f"""
from stepkit.torch import MemoryBudget
{COMMON}
(model := stack())(torch.ones(256))
with MemoryBudget("2MiB", model):
    model(torch.ones(256)).sum().backward()
"""


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.slow(but="plain")
def test_an_unmodified_script_fits_and_gives_the_same_bits(tmp_path, name):
    (tmp_path / "train.py").write_text(COMMON + textwrap.dedent(SCRIPTS[name]))
    plain = python(tmp_path, "train.py")
    ours = python(tmp_path, "-m", "stepkit", "run", "--budget", "6 MiB", "-o", "report", "train.py")
    assert (plain.returncode, ours.returncode) == (0, 0), plain.stderr + ours.stderr
    expected = re.findall("weights [^ ].*", plain.stdout)
    assert expected
    assert re.findall("weights [^ ].*", ours.stdout) == expected
    peak, unswapped = re.search(r"ensors peaked at (.*?), .*\((.*?) without", ours.stdout, re.S).groups()
    peak, unswapped = (parse_size("", "", size).on(-1) for size in (peak, unswapped))
    assert peak <= 6 * 2**20 < 0.7 * unswapped
    assert "by layer" in (tmp_path / "report/memory.html").read_text()
    assert len(Trace.load(tmp_path / "report/memory_trace.json").ops) > 30


NANO_GPT = """
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 96), nn.Linear(96, 64)

        def forward(self, x):
            x = x + nn.functional.scaled_dot_product_attention(*[self.norm(x)] * 3, is_causal=True)
            return x + self.down(nn.functional.gelu(self.up(x)))

    class Gpt(nn.Module):
        def __init__(self):
            super().__init__()
            self.wte, self.h = nn.Embedding(65, 64), nn.ModuleList(Block() for _ in range(6))
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, tokens):
            x, self.seen = self.wte(tokens)[:, None], self.seen + 1
            for block in self.h:
                x = block(x)
            return nn.functional.cross_entropy((x @ self.wte.weight.T).view(-1, 65), tokens.view(-1))

    optimizer = torch.optim.AdamW((model := Gpt()).parameters())
    model = torch.compile(model, fullgraph=True)
    for _ in range(4):
        (loss := model(torch.randint(65, (16, 128)))).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            print("loss", loss.item(), model(torch.randint(65, (16, 128))).item(), model.seen.item())
"""


@pytest.mark.slow
def test_a_script_that_compiles_its_whole_model_fits(tmp_path):
    (tmp_path / "train.py").write_text(COMMON + textwrap.dedent(NANO_GPT))
    eager = textwrap.dedent(NANO_GPT).replace("torch.compile(model, fullgraph=True)", "model")
    plain = python(tmp_path, "-c", COMMON + eager)
    ours = python(tmp_path, "-m", "stepkit", "run", "--budget", "10MiB", "train.py")
    expected, losses = (
        [float(each) for line in re.findall("^loss (.*)", done.stdout, re.M) for each in line.split()]
        for done in (plain, ours)
    )
    assert (ours.returncode, len(expected), losses) == (0, 12, pytest.approx(expected, rel=1e-4)), ours.stderr
    assert "a compiled graph was cut" in ours.stdout


AWKWARD = """
    import concurrent.futures, multiprocessing, numpy as np, warnings
    from torch.fx.experimental.proxy_tensor import make_fx
    warnings.simplefilter("ignore")
    print("weights give", torch.func.jacrev(torch.sin)(torch.ones(2)).sum().item())

    class Accumulate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(weight)
            return x * weight

        @staticmethod
        def backward(ctx, gradient):
            (weight,) = ctx.saved_tensors
            return gradient * weight * getattr(weight, "factor", 1), None

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(torch.from_numpy(array), freeze=False)
            self.body, self.u = stack(), torch.ones(256)
            self.scale = nn.Parameter(torch.ones(256))
            self.scale.factor = 0.5

        def forward(self, x):
            weight = self.body[0].weight
            self.u.data = nn.functional.normalize(weight.data @ self.u.data, dim=0)
            x = self.body(x + self.table.weight[0]) * self.u.dot(weight.mv(self.u))
            return Accumulate.apply(x, self.scale)

    array = np.ones((4, 256), np.float32)
    optimizer = torch.optim.Adam((model := Model()).parameters())
    for step in range(6):
        x = torch.randn(8, 256)
        loss = model(x).sum() + model(-x).square().sum() + torch.func.jvp(model.body, (x,), (x,))[1].sum()
        (loss + torch.func.grad(lambda x: model.body(x).sum())(x).detach().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                pool.submit(len, model.body[2].state_dict()).result()
        if step == 2:
            torch.__future__.set_swap_module_params_on_conversion(True)
            del loss
            model.body.load_state_dict({k: v * 0.9 for k, v in model.body.state_dict().items()}, strict=False)
        if step == 3:
            print("weights give", make_fx(model.body)(x)(x).sum().item())
            print("weights give", torch.func.functionalize(model.body)(x).sum().item())
    torch.save(model.state_dict(), "weights.pt")
    print("weights give", array.sum())
    show(model)
"""


@pytest.mark.slow
def test_a_script_that_shares_and_transforms_runs_as_under_python(tmp_path):
    (tmp_path / "train.py").write_text(COMMON + textwrap.dedent(AWKWARD))
    plain = python(tmp_path, "train.py")
    assert len(expected := re.findall("weights [^ ].*", plain.stdout)) == 5, plain.stderr
    for options in ([], ["--budget", "5MiB"]):
        ours = python(tmp_path, "-m", "stepkit", "run", *options, "train.py")
        assert (ours.returncode, re.findall("weights [^ ].*", ours.stdout)) == (0, expected), ours.stderr


LOOKS_AT_AUTOGRAD = """
    import weakref
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils._python_dispatch import TorchDispatchMode

    class Lister(TorchDispatchMode):
        def __torch_dispatch__(self, function, kinds, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    model, seen = stack(), []
    for step in range(8):
        with Lister():
            hidden = model(torch.ones(64, 256))
            loss = model[0](sine := hidden.sin()).sum()
            seen.append(sine.grad_fn._saved_self is hidden)
            saved = weakref.ref(hidden.untyped_storage())
            del hidden, sine
            loss.backward(retain_graph=step == 1)
        seen += [saved() is None, torch._C._autograd._top_saved_tensors_default_hooks(True)]
    traced = make_fx(lambda x: torch.autograd.grad(model(x).sum(), x))
    seen.append(traced(torch.ones(256).requires_grad_()).code)

    class ChangesABase(nn.Linear):
        def forward(self, x):
            view = (base := super().forward(x))[:]
            return base.mul_(3), view

    base, view = ChangesABase(256, 256)(hidden := model(torch.randn(64, 256)))
    (base.sin().sum() + base.cos().sum() + view.tanh().sum()).backward()
    seen.append(model[0].weight.grad.tolist())
    sine, saved = (hidden := model(torch.ones(64, 256)) * 2).sin(), weakref.ref(hidden.untyped_storage())
    model[0](sine)
    hidden.data = torch.empty(0)
    model[0](sine)
    seen.append(saved() is None)
    seen.append(type(vars(torch.Tensor).get("data")))
    print("weights give", repr(seen))
"""


@pytest.mark.skipif(not private.shows_saved_tensors, reason="needs PyTorch 2.8")
@pytest.mark.slow
def test_without_a_budget_autograd_is_as_under_python(tmp_path):
    (tmp_path / "train.py").write_text(COMMON + textwrap.dedent(LOOKS_AT_AUTOGRAD))
    plain, ours = python(tmp_path, "train.py"), python(tmp_path, "-m", "stepkit", "run", "train.py")
    assert len(expected := re.findall("weights [^ ].*", plain.stdout)) == 1, plain.stderr
    assert (ours.returncode, re.findall("weights [^ ].*", ours.stdout)) == (0, expected), ours.stderr


@pytest.mark.slow
@pytest.mark.parametrize("call", ["model(torch.ones(2048, 256))", "torch.vmap(model)(torch.ones(2048, 256))"])
def test_without_a_budget_the_report_is_that_of_a_budget_that_fits(tmp_path, call):
    loop = f"model = stack()\nfor _ in range(4): {call}.square().sum().backward()"
    (tmp_path / "train.py").write_text(COMMON + loop)

    def figures(*options):
        done = python(tmp_path, "-m", "stepkit", "run", *options, "train.py")
        found = re.search(
            r"needs at least (.*?)[,)].*?peak +(.*?B).*?saved +(.*?B).*?swapping:\n(.*?)\n\n",
            done.stdout,
            re.S,
        )
        assert found, done.stdout + done.stderr
        return [parse_size("", "", size).on(-1) for size in found.groups()[:3]], found[4]

    (watched, layers), (hooked, expected) = figures(), figures("--budget", "100%")
    assert (watched, layers) == (pytest.approx(hooked, rel=0.2), expected)


GREEDY = f"""{COMMON}
class Greedy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: gradient + torch.zeros(4 << 20)[0])

model = stack()
for length in range(1, int(sys.argv[1]) + 1):
    Greedy.apply(model(torch.ones(length, 256))).sum().backward()
    print("finished", length)
"""


WIDE = f"""{COMMON}
logits = nn.Linear(8, 4096)(torch.ones(512, 8))
nn.functional.cross_entropy(logits, torch.arange(512)).backward()
"""
GREEDY_MODEL = f"""{COMMON}
(model := nn.Linear(1, 1)).register_forward_hook(lambda *_: torch.ones(4 << 20)[0] + 1)
torch.no_grad()(model)(torch.ones(1))
"""
# After an evaluation, larger tensors than these would go to the spill file.
GREEDY_EVALUATION = f"""{COMMON}
model = stack()
with torch.no_grad():
    for length in range(1, 9):
        model(torch.ones(length, 256)), [torch.ones(4 << 10) for _ in range(1024)]
"""


@pytest.mark.parametrize(
    ("steps", "message"), [("12", "BudgetError: at least"), ("1", "last step did not fit")]
)
def test_a_step_that_cannot_fit_fails_the_script(tmp_path, steps, message):
    (tmp_path / "train.py").write_text(GREEDY)
    done = python(tmp_path, "-m", "stepkit", "run", "--budget", "8MiB", "train.py", steps)
    assert (done.returncode, message in done.stderr, "finished 2" in done.stdout) == (1, True, False)


@pytest.mark.parametrize("command", ["run", "profile"])
@pytest.mark.slow
def test_a_module_keeps_its_arguments_and_exit_status(tmp_path, command):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/sibling.py").write_text(COMMON)
    (tmp_path / "package/train.py").write_text(
        textwrap.dedent("""
            from .sibling import *
            print(__name__, sys.argv[0].endswith("package/train.py"), sys.argv[1:])
            optimizer = torch.optim.SGD((model := stack()).parameters())
            for _ in range(3):
                model(torch.ones(256)).sum().backward()
                optimizer.step()
            sys.exit(7)
        """)
    )
    done = python(tmp_path, "-m", "stepkit", command, "-m", "package.train", "-m", "--budget", "x", "-o")
    assert done.returncode == 7, done.stderr
    assert "__main__ True ['-m', '--budget', 'x', '-o']" in done.stdout
    assert re.search(r"3 steps.*budget +none" if command == "run" else "Wrote profile.csv", done.stdout, re.S)


@pytest.mark.parametrize(
    ("arguments", "source", "status", "message"),
    [
        (
            ["--budget", "lots", "train.py"],
            "print('started')",
            1,
            "--budget is 'lots'; expected a number of bytes",
        ),
        (["absent.py"], "", 1, "No such file"),
        (["-m", "absent"], "", 1, "No module named absent"),
        (["train.py"], "raise SystemExit(3)", 3, "did not import PyTorch"),
        (["train.py"], "import torch", 0, "no call of a module with parameters was seen"),
        (
            ["--budget", "3MiB", "train.py"],
            COMMON + "stack()(torch.ones(2048, 256))",
            1,
            "That was in forward",
        ),
        (
            ["--budget", "8MiB", "train.py"],
            GREEDY_EVALUATION,
            1,
            "BudgetError: at least",
        ),
        (["--budget", "8MiB", "train.py"], GREEDY_MODEL, 1, "the last step did not fit"),
        (
            ["--budget", "8MiB", "train.py"],
            GREEDY_EVALUATION.replace("1, 9", "1"),
            0,
            "after an evaluation the script needed 16.",
        ),
        (["--budget", "8MiB", "train.py"], WIDE, 0, "ran in chunks"),
        (["--budget", "8MiB", "--exact", "train.py"], WIDE, 1, "With exact=False"),
        (["train.py"], OWN_BUDGET, 0, "the script set a budget of its own"),
    ],
    ids=[
        "size",
        "script",
        "module",
        "no PyTorch",
        "no model",
        "too small",
        "evaluation",
        "inference",
        "after an evaluation",
        "chunks",
        "exact",
        "its own budget",
    ],
)
@pytest.mark.slow(but="[s")
def test_what_goes_wrong_is_said(tmp_path, arguments, source, status, message):
    (tmp_path / "train.py").write_text(source)
    done = python(tmp_path, "-m", "stepkit", "run", *arguments)
    assert (done.returncode, "started" in done.stdout.split()) == (status, False)
    assert message in done.stderr


def test_a_loop_without_backward_is_not_one_endless_step(tmp_path):
    (tmp_path / "serve.py").write_text(
        COMMON + "model = nn.Linear(1, 1)\nfor _ in range(1100): model(torch.ones(1))"
    )
    assert "stepkit: 3 steps" in python(tmp_path, "-m", "stepkit", "run", "serve.py").stdout
