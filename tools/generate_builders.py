"""Writes `mlx_optim/builders.py` and `mlx_optim/optimizers/__init__.py` from the optimizers.

Run `make builders` after adding an optimizer or an option. A test fails while they are stale.
"""

import ast
import dataclasses
import subprocess
import sys
import types
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Annotated, Literal, Union, get_args, get_origin, get_type_hints

PACKAGE = Path(__file__).parent.parent / "mlx_optim"
NOTICE = "Written by tools/generate_builders.py; run `make builders` rather than editing it."
INHERITED_SETTERS = {"transforms", "groups", "skip_nonfinite", "precision"}


def exported_optimizers():
    """`{class name: module}`, read without importing the files that this script writes."""
    found = {}
    for path in sorted((PACKAGE / "optimizers").glob("[a-z]*")):
        source = path / "__init__.py" if path.is_dir() else path
        for node in ast.parse(source.read_text()).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                found |= dict.fromkeys(ast.literal_eval(node.value), path.stem)
    return dict(sorted(found.items(), key=lambda item: item[0].lower()))


def optimizers_source(modules):
    imports = "".join(f"from mlx_optim.optimizers.{m} import {n}\n" for n, m in modules.items())
    return f'"""One file for each rule.\n\n{NOTICE}\n"""\n\n{imports}\n__all__ = {list(modules)}\n'


def spell(annotation):
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return spell(arguments[0])
    if origin in (Union, types.UnionType):
        if Callable in map(get_origin, arguments):
            return "Scalar | None" if types.NoneType in arguments else "Scalar"
        return " | ".join(map(spell, arguments))
    if origin is Literal:
        return f"Literal{list(arguments)}"
    if origin is not None:
        return f"{origin.__name__}[{', '.join(map(spell, arguments))}]"
    return "None" if annotation is types.NoneType else annotation.__name__


def builder_source(optimizer):
    name = optimizer.__name__
    hints = get_type_hints(optimizer, localns={"BuilderOf": object}, include_extras=True)
    fields = [f for f in dataclasses.fields(optimizer) if f.name not in INHERITED_SETTERS]
    fields.sort(key=lambda field: field.kw_only)
    typed = {field.name: f"{field.name}: {spell(hints[field.name])}" for field in fields}
    required = [field.name for field in fields if field.default is dataclasses.MISSING]
    names = required or ["lr"]
    signature = ", ".join(
        typed[n] if required else f"{typed[n]} = {name}.DEFAULT_LR" for n in names
    )
    lines = [
        f"class {name}Builder(Builder[{name}], builds={name}):",
        f'    """Builds `{name}`, with a setter for each of its options."""',
        f"    def __init__(self, {signature}) -> None:",
        f"        super().__init__({', '.join(names)})",
        "    @classmethod",
        f"    def new(cls, {signature}) -> Self:",
        f"        return cls({', '.join(names)})",
    ]
    for option, parameter in typed.items():
        lines += ["    @setter", f"    def {option}(self, {parameter}) -> Self:"]
        lines += [f'        return self._set("{option}", {option})']
    return "\n".join(lines)


def builders_source(optimizers):
    subclasses_first = sorted(optimizers, key=lambda optimizer: -len(optimizer.__mro__))
    overloads = [(f"type[{o.__name__}]", f"type[{o.__name__}Builder]") for o in subclasses_first]
    lines = [
        f'"""A typed builder for each optimizer.\n\n{NOTICE}\n"""',
        "from collections.abc import Sequence",
        "from typing import TYPE_CHECKING, Any, Literal, Self, overload",
        "from mlx.core import Dtype",
        "from mlx_optim.core.builder import Builder",
        "from mlx_optim.options.scalars import Scalar",
        "from mlx_optim.options.field import setter",
        f"from mlx_optim.optimizers import {', '.join(o.__name__ for o in optimizers)}",
        f"__all__ = {[f'{o.__name__}Builder' for o in optimizers]}",
        *map(builder_source, optimizers),
        "if TYPE_CHECKING:",
        "    class BuilderOf:",
        '        """Tells a type checker which builder `X.builder` is."""',
    ]
    for owner, builder in [*overloads, ("type", "Any")]:
        lines += ["        @overload"]
        lines += [f"        def __get__(self, instance: Any, owner: {owner}) -> {builder}: ..."]
    lines += ["        def __get__(self, instance: Any, owner: Any) -> Any: ..."]
    return "\n".join(lines) + "\n"


def tidy(path, source):
    for command in (["check", "--fix-only", "-q"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--stdin-filename", str(path)]
        source = subprocess.run(
            ruff, input=source, capture_output=True, text=True, check=True
        ).stdout
    return source


def generated_files():
    modules = exported_optimizers()
    classes = [getattr(import_module(f"mlx_optim.optimizers.{m}"), n) for n, m in modules.items()]
    sources = {
        PACKAGE / "optimizers" / "__init__.py": optimizers_source(modules),
        PACKAGE / "builders.py": builders_source(classes),
    }
    return {path: tidy(path, source) for path, source in sources.items()}


if __name__ == "__main__":
    # Bare stand-ins for the two packages, whose own imports may be what is out of date.
    for package, folder in (
        ("mlx_optim", PACKAGE),
        ("mlx_optim.optimizers", PACKAGE / "optimizers"),
    ):
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(folder)]
    for path, source in generated_files().items():
        path.write_text(source)
