"""The examples, and the code, names and links in the README and the manual."""

import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES_WITH_CODE = ("optimizer", "profiling", "distributed")


def demo(*arguments):
    command = [sys.executable, ROOT / "examples" / "train_text.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.subprocess
@pytest.mark.parametrize(
    "own_text", [False, pytest.param(True, id="file"), pytest.param(False, marks=pytest.mark.gpu, id="gpu")]
)
@pytest.mark.slow
def test_the_demo_learns_and_reports(tmp_path, own_text):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dög\n" * 100, encoding="utf-8")
    done = demo("--seconds", "2", *([tmp_path / "text"] if own_text else []))
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"^ *\d+ +[-\d.]+ +([\d.]+)$", done.stdout, re.MULTILINE)]
    assert len(losses) == 9
    assert losses[-1] < losses[0]
    assert ("4,500 bytes" in done.stdout) == own_text
    assert re.search(
        r"^CPU: .*^A step, in ms: forward.*^clip +[\d.]+ +[\d.]+ +([\d.]+x|unknown: .* busy)$",
        done.stdout,
        re.M | re.S,
    )
    plain, budgeted = map(
        float, re.findall(r"^(?:plain|under a budget) +([\d.]+) +\d+ \(\+\d+\) +[\d.]+$", done.stdout, re.M)
    )
    assert 0 < budgeted < 0.51 * plain
    assert float(done.stdout.split()[-1]) <= (0 if "Training on cpu" in done.stdout else 1e-4)


@pytest.mark.parametrize(("is_busy", "verdict"), [(False, r"[\d.]+x"), (True, "unknown: .* busy")])
@pytest.mark.slow
def test_the_demo_gives_a_speed_up_only_on_a_quiet_machine(monkeypatch, capsys, is_busy, verdict):
    import swap_models
    import train_text

    monkeypatch.setattr("stepkit._timing.contention.Contention.found", lambda _: is_busy)
    model, batch = swap_models.transformer(depth=1)
    model(batch).backward()
    train_text.compare_with_pytorch(model)
    assert len(re.findall(rf"^\w+ +[\d.]+ +[\d.]+ +{verdict}$", capsys.readouterr().out, re.M)) == 3


@pytest.mark.subprocess
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_pool_example_finds_the_true_spreads(device):
    command = [sys.executable, ROOT / "examples" / "pool_pca.py", "--mib", "8", "--device", device]
    output = subprocess.check_output(command, text=True)
    spreads = re.search(r"iteration 6: spreads (.*) in", output)[1].split()
    assert list(map(float, spreads)) == pytest.approx([8, 4, 2], rel=0.03)
    assert "8.00 MiB (32.0 MiB without the budget)" in output


@pytest.mark.subprocess
@pytest.mark.hub
def test_the_fine_tuning_example_learns_within_its_budget(tmp_path):
    (tmp_path / "text").write_text("A stepkit scheduler swaps the weights. " * 20)
    command = [sys.executable, ROOT / "examples" / "finetune_distilgpt2.py", tmp_path / "text"]
    output = subprocess.check_output([*command, "--steps", "3", "--tokens", "16"], text=True)
    before, after = map(float, re.findall(r"validation loss ([\d.]+)", output))
    assert after < before
    assert re.search(r"budget +416.6 MiB.*\npeak .* MiB \(1.\d+ GiB without the budget\)", output)


@pytest.mark.subprocess
@pytest.mark.slow
def test_the_parallel_example_learns_in_every_mode(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog\n" * 100)
    modes = ["32", "16", "8", "4", "2", "1", "block", "hook"]
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    arguments = [
        ROOT / "examples" / "train_parallel.py",
        tmp_path / "text",
        "--steps",
        "20",
        "--mode",
        *modes,
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([*command, *arguments], text=True, timeout=300, env=environment)
    for mode, part in zip(modes, output.split("Mode ")[1:], strict=True):
        first, *_, last = map(float, re.findall(r"validation loss ([\d.]+)", part))
        assert part.startswith(mode)
        assert last < 0.9 * first


@pytest.mark.subprocess
@pytest.mark.slow
def test_the_demo_explains_a_bad_file(tmp_path):
    assert "cannot read" in demo(tmp_path / "absent").stderr
    (tmp_path / "short").write_text("hello")
    assert "has 5 bytes; expected at least" in demo(tmp_path / "short").stderr


def code_of(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)
    assert blocks
    return "\n".join(blocks)


@pytest.mark.parametrize("page", PAGES_WITH_CODE)
def test_documented_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code_of(f"docs/{page}.md"), {})


@pytest.mark.subprocess
@pytest.mark.parametrize("page", ["README.md", "docs/budgets.md"])
@pytest.mark.slow(but="README")
def test_documented_code_that_switches_the_allocator_on_runs(page, tmp_path):
    done = subprocess.run([sys.executable, "-c", code_of(page)], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_links_in_the_manual_lead_somewhere():
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                    page.name
                )


def test_the_manual_is_short():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in pages) <= 15_000


@pytest.mark.parametrize("module", ["stepkit", "stepkit.swap", "stepkit.distributed", "stepkit.torch"])
def test_the_api_page_has_every_public_name_with_its_arguments(module):
    module, page = importlib.import_module(module), (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for name in module.__all__:
        found = getattr(module, name)
        if inspect.ismodule(found):
            assert f"## stepkit.{name}\n" in page
        elif f"`{name}`" not in page:
            bare = [
                each.replace(annotation=each.empty) for each in inspect.signature(found).parameters.values()
            ]
            assert f"`{name}{inspect.Signature(bare)}`" in page
