"""The package's shape, and the manual's code and claims."""

import ast
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mlx_optim as optim
from mlx_optim.cli.lora import optimizers, parsing, rules

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BESIDE_MLX = {
    "cli": ("mlx_lm", "numpy", "tqdm", "yaml"),
    "run": ("matplotlib", "numpy", "tensorboardX", "tqdm"),
}
BESIDE_THE_LAYERS = {"mlx_optim.__version__"}
every_page = pytest.mark.parametrize("page", PAGES, ids=[page.name for page in PAGES])


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_run_one_way_and_only_the_command_needs_mlx_lm():
    table = (ROOT / "docs/architecture.md").read_text().split("## ")[1]
    rows = [row.split("|")[1] for row in table.splitlines() if row.startswith("| `")]
    layer = {name: index for index, row in enumerate(rows) for name in re.findall(r"`(\w+)`", row)}
    for path in set((ROOT / "mlx_optim").rglob("*.py")) - {ROOT / "mlx_optim/__init__.py"}:
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for name in set(imports(path)) - BESIDE_THE_LAYERS:
            package, *inside = name.split(".")
            if package == "mlx_optim":
                assert layer[inside[0]] <= layer[own], f"{path} imports {name}"
            elif package not in BESIDE_MLX.get(own, ()):
                assert package == "mlx" or package in sys.stdlib_module_names, f"{path}: {name}"


def test_the_command_uses_only_the_public_names_of_the_trainer_and_the_plan():
    for path in (ROOT / "mlx_optim/cli/lora").rglob("*.py"):
        for name in imports(path):
            if inside := re.fullmatch(r"mlx_optim\.(run|memory)(?:\.(.*))?", name):
                assert inside[2] in getattr(optim, inside[1]).__all__, f"{path} imports {name}"


@every_page
def test_the_code_in_the_manual_runs(page, tmp_path, monkeypatch):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    if not blocks:
        pytest.skip("it has no code")
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks), str(page), "exec"), {"__name__": "__main__"})


@every_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_files_that_the_architecture_names_exist():
    names = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    files = [*ROOT.glob("mlx_optim/**/*.py"), *ROOT.glob("tests/**/*.py")]
    assert names
    assert [name for name in names if not any(file.match(name) for file in files)] == []


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


@pytest.mark.parametrize("name", optim.optimizers.__all__)
def test_the_manual_has_each_optimizers_defaults(name):
    page = (ROOT / "docs/optimizers.md").read_text()
    row = re.search(rf"^- `{name}\((.*?)\)`", page, re.MULTILINE)
    documented = inspect.signature(eval(f"lambda {row[1]}: None")).parameters
    actual = inspect.signature(getattr(optim, name)).parameters
    common = inspect.signature(optim.Optimizer).parameters
    assert [(n, p.default) for n, p in documented.items()] == [
        (n, p.default) for n, p in actual.items() if n not in common
    ]


def test_the_manual_has_the_defaults_that_each_name_gets():
    def built(code):
        if code.startswith("--"):
            given = parsing.given_by(["--train", *code.split()])
            return optimizers.build(rules.complete(given), {})
        return eval(code, vars(optim) | {"lr": 0.5})

    section = (ROOT / "docs/optimizers.md").read_text().split("## The defaults")[1].split("## ")[0]
    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if line[:3] == "| `"]
    assert len(rows) == 6
    for code, _, lr, correction, decay, guard in rows:
        optimizer = built(code.strip("`"))
        assert optimizer.lr == (0.5 if lr == "given" else float(lr)), code
        assert optimizer.weight_decay == float(decay), code
        assert optimizer.bias_correction == (correction == "yes"), code
        assert optimizer.skip_nonfinite == (guard == "on"), code


def test_too_old_a_python_gets_a_plain_message(tmp_path):
    old = tmp_path / "python3.9"
    old.write_text('#!/bin/sh\n[ "$1" = -V ] && echo "Python 3.9.6" || exit 1\n')
    old.chmod(0o755)
    command = ["make", "demo", f"PYTHON={old}", f"VENV={tmp_path}/venv"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode != 0
    assert re.search(r"needs Python 3\.11 or newer.*Python 3\.9\.6", result.stdout)


def test_make_finds_a_newer_python_beside_an_old_python3(tmp_path):
    for name, status in [("python3", 1), ("python3.12", 0)]:
        (tmp_path / name).write_text(f"#!/bin/sh\nexit {status}\n")
        (tmp_path / name).chmod(0o755)
    command = [shutil.which("make"), "--dry-run", "demo", f"VENV={tmp_path}/venv"]
    plan = subprocess.check_output(command, cwd=ROOT, env={"PATH": str(tmp_path)}, text=True)
    assert f"python3.12 -m venv {tmp_path}/venv" in plan
