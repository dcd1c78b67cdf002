"""Writes `builders.py`, `core/builder_of.pyi` and `optimizers/__init__.py` from the optimizers.

Run `make builders` after adding an optimizer or an option. A test fails while they are stale.
"""

import subprocess
import sys
import types
from collections.abc import Callable
from importlib import import_module
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Literal, Union, get_args, get_origin, get_type_hints

PACKAGE = Path(__file__).parent.parent / "mlx_optim"
NOTICE = "Written by tools/generate_builders.py; run `make builders` rather than editing it."
ALIASES = {
    "transforms": "Transforms",
    "groups": "Groups",
    "skip_nonfinite": "Guard",
    "ns_coefficients": "Coefficients",
}


def all_optimizers():
    """Every class in `optimizers/` that can take a step, by name."""
    files = (PACKAGE / "optimizers").glob("[a-z]*.py")
    modules = [f"mlx_optim.optimizers.{path.stem}" for path in files]
    found = [
        value
        for module in modules
        for value in vars(import_module(module)).values()
        if is_optimizer(value) and value.__module__ == module and not is_base(value)
    ]
    return sorted(found, key=lambda optimizer: optimizer.__name__.lower())


def is_optimizer(value):
    return isinstance(value, type) and issubclass(value, import_module("mlx_optim.rules").Optimizer)


def is_base(optimizer):
    own = [kind for kind in optimizer.__mro__ if kind.__module__.startswith("mlx_optim.optimizers")]
    return not any(vars(kind).keys() & {"rule", "minimize"} for kind in own)


def optimizers_source(optimizers):
    imports = "".join(f"from {o.__module__} import {o.__name__}\n" for o in optimizers)
    names = [o.__name__ for o in optimizers]
    return f'"""One file for each rule.\n\n{NOTICE}\n"""\n\n{imports}\n__all__ = {names}\n'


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


def field(optimizer, name):
    """One line, with the option's type and its default."""
    hint = get_type_hints(optimizer, include_extras=True)[name]
    default = optimizer._signature.parameters[name].default
    line = f"    {name}: Field[{ALIASES.get(name) or spell(hint)}]"
    return line if default is Parameter.empty else f"{line} = {default!r}"


def bases_of(optimizer):
    """The base classes that declare options. Each gets a builder, from which others inherit."""
    bases = filter(is_optimizer, optimizer.__mro__[1:])
    return [base for base in bases if is_base(base) and base._options.keys() & vars(base).keys()]


def builder_lines(optimizer):
    name, bases = optimizer.__name__, bases_of(optimizer)
    nearest = [base for base in bases if not any(base in bases_of(other) for other in bases)]
    built = "Built" if is_base(optimizer) else name
    parents = [f"{base.__name__}Builder[{built}]" for base in nearest] or ["Builder[Built]"]
    parents += [] if is_base(optimizer) else [f"builds={name}"]
    inherited = {field(base, option) for base in nearest for option in base._options}
    lines, marker = [f"class {name}Builder({', '.join(parents)}):"], "    _: KW_ONLY"
    for option, parameter in optimizer._signature.parameters.items():
        if (line := field(optimizer, option)) not in inherited:
            if parameter.kind is parameter.KEYWORD_ONLY and marker not in lines:
                lines.append(marker)
            lines.append(line)
    return lines


def builders_source(optimizers):
    lines = [
        f'"""A typed builder for each optimizer.\n\n{NOTICE}\n"""',
        "",
        "# Each default is a bare value, until `Builder` wraps it in a `Field`.",
        '# mypy: disable-error-code="assignment"',
        "# ruff: noqa: F403, F405",
        "",
        "from collections.abc import Sequence",
        "from dataclasses import KW_ONLY",
        "from typing import TYPE_CHECKING, Literal",
        "from mlx.core import Dtype",
        "from mlx_optim.core.builder import Builder, Built, Field",
        "from mlx_optim import optimizers",
        "from mlx_optim.optimizers import *",
        "from mlx_optim.optimizers.newton_schulz import Coefficients",
        "from mlx_optim.options.checks import Guard",
        "from mlx_optim.options.scalars import Scalar",
        "from mlx_optim.options.settings import Groups",
        "from mlx_optim.transforms.base import Transforms",
        "if not TYPE_CHECKING:  # a type checker cannot read this, and exports every class below",
        '    __all__ = [f"{name}Builder" for name in optimizers.__all__]',
    ]
    bases = dict.fromkeys(base for o in optimizers for base in reversed(bases_of(o)))
    for optimizer in [*bases, *optimizers]:
        lines += builder_lines(optimizer)
    return "\n".join(lines) + "\n"


def builder_of_stub(optimizers):
    subclasses_first = [o.__name__ for o in sorted(optimizers, key=lambda o: -len(o.__mro__))]
    overloads = [(f"type[o.{name}]", f"type[b.{name}Builder]") for name in subclasses_first]
    lines = [
        f"# {NOTICE}",
        "from typing import Any, overload",
        "from mlx_optim import builders as b, optimizers as o",
        "class BuilderOf:",
    ]
    for owner, builder in [*overloads, ("type", "Any")]:
        lines += [
            "    @overload",
            f"    def __get__(self, _: Any, owner: {owner}, /) -> {builder}: ...",
        ]
    return "\n".join(lines) + "\n"


def tidy(path, source):
    for command in (["check", "--fix-only", "-q"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--stdin-filename", str(path)]
        source = subprocess.run(
            ruff, input=source, capture_output=True, text=True, check=True
        ).stdout
    return source


def generated_files():
    classes = all_optimizers()
    sources = {
        PACKAGE / "optimizers" / "__init__.py": optimizers_source(classes),
        PACKAGE / "builders.py": builders_source(classes),
        PACKAGE / "core" / "builder_of.pyi": builder_of_stub(classes),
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
