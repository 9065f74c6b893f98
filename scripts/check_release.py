"""Checks what `make wheel` left in dist/, and installs stepkit as users would, away from the checkout."""

import argparse
import importlib.metadata
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MOST_MEGABYTES = 25
MOST_IMPORT_MS = 30
# The oldest PyTorch that is supported has no DLPack exchange table.
COMPANIONS = {"numpy": [], "torch": ["torch==2.13.0"], "old-torch": ["torch==2.6.0"], "git": []}
PAGES = ["README.md", *(f"docs/{name}.md" for name in ("budgets", "optimizer", "profiling", "distributed"))]
TIME_THE_IMPORT = """if 1:
    import sys, time, numpy
    start = time.perf_counter()
    import stepkit
    print((time.perf_counter() - start) * 1e3)
    assert not {"torch", "jax", "cupy", "mpi4py"} & set(sys.modules)"""


def require(holds: object, what: str) -> None:
    print(f"{'ok' if holds else 'FAILED':<7}{what}", flush=True)
    if not holds:
        sys.exit(1)


def the_wheel() -> Path:
    wheels = list((ROOT / "dist").glob("*.whl"))
    if len(wheels) != 1:
        sys.exit(f"dist/ has {len(wheels)} wheels; run `make wheel` first")
    return wheels[0]


def check_contents(architectures: str, folder: Path) -> None:
    wheel = the_wheel()
    megabytes = wheel.stat().st_size / 1e6
    require("manylinux" in wheel.name and megabytes < MOST_MEGABYTES, f"{wheel.name}: {megabytes:.1f} MB")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    require(all((folder / "stepkit" / name).exists() for name in ("py.typed", "_core.pyi")), "it is typed")
    module, *others = folder.rglob("*.so*")
    require(not others, "it bundles no library")
    files = importlib.metadata.files("nvidia-cuda-cuobjdump") or []
    program = next(str(file.locate()) for file in files if file.name == "cuobjdump")
    for kind, option in (("machine code", "--list-elf"), ("PTX", "--list-ptx")):
        found = set(re.findall(r"sm_(\d+)", subprocess.check_output([program, option, module], text=True)))
        wanted = set(re.findall(r"(\d+)(?:;|$)" if kind == "PTX" else r"\d+", architectures))
        require(found == wanted, f"it has {kind} for {', '.join(sorted(found, key=int))}")


def check_installation(name: str, folder: Path) -> None:
    source = f"git+{ROOT.as_uri()}" if name == "git" else str(the_wheel())
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    python = folder / "env" / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", source, *COMPANIONS[name]], check=True)

    def run(*arguments: str | Path) -> str:
        return subprocess.check_output([python, "-I", *arguments], cwd=folder, text=True)

    print(f"\n{name}: {run('-m', 'stepkit', 'info')}", end="")
    ms = statistics.median(float(run("-c", TIME_THE_IMPORT)) for _ in range(11))
    print(f"{'ok' if ms < MOST_IMPORT_MS else 'MISS':<7}the import adds {ms:.1f} ms to NumPy's")
    for page in PAGES if COMPANIONS[name] else PAGES[1:4]:
        blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)
        blocks = [each for each in blocks if COMPANIONS[name] or "torch" not in each]
        run("-c", "\n".join(blocks))
        require(blocks, f"the code in {page} runs")
    if COMPANIONS[name]:
        subprocess.run([python, "-m", "pip", "install", "--quiet", "tqdm"], check=True)
        examples = shutil.copytree(ROOT / "examples", folder / "examples")
        demo = subprocess.check_output([python, "train_text.py", "--seconds", "3"], cwd=examples, text=True)
        require(float(demo.split()[-1]) < 1e-4, "the demo trains, and gets the same weights under a budget")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", choices=["contents", *COMPANIONS])
    parser.add_argument("--architectures", default="", help="what `contents` expects, as in CUDAARCHS")
    options = parser.parse_args()
    for name in options.checks:
        with tempfile.TemporaryDirectory() as folder:
            if name == "contents":
                check_contents(options.architectures, Path(folder))
            else:
                check_installation(name, Path(folder))


if __name__ == "__main__":
    main()
