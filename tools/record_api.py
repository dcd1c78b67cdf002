"""Writes `tests/data/api.txt`: every public name, with its signature or its default value.

A line that changes or goes may break users' programs, and then needs an entry in the changelog.
"""

import inspect
from pathlib import Path
from types import ModuleType

import mlx_optim

FILE = Path(__file__).parent.parent / "tests/data/api.txt"
BASES = (mlx_optim.Optimizer, mlx_optim.Updatable)


def signature(function):
    """Without annotations, whose spelling differs between Pythons."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return str(inspect.Signature(bare, __validate_parameters__=False))


def members(cls):
    """What it adds to the base classes. Its options are in its signature."""
    inherited = {
        name for base in BASES if base is not cls and issubclass(cls, base) for name in dir(base)
    }
    for name in dir(cls):
        owner = next(base for base in cls.__mro__ if name in vars(base))
        is_option = name in getattr(cls, "_options", ())
        if name.startswith("DEFAULT_"):
            yield f"{name} = {getattr(cls, name)!r}"
        elif owner.__module__.startswith("mlx_optim") and not (
            name[0] == "_" or is_option or name in inherited
        ):
            member = getattr(cls, name)
            yield name + (signature(member) if inspect.isroutine(member) else "")


def lines(module=mlx_optim):
    for name in sorted(module.__all__):
        value, full_name = getattr(module, name), f"{module.__name__}.{name}"
        if isinstance(value, ModuleType):
            yield from lines(value)
        elif inspect.isclass(value) and not hasattr(value, "__origin__"):
            yield full_name + signature(value)
            yield from (f"{full_name}.{member}" for member in members(value))
        else:
            yield full_name + (signature(value) if inspect.isroutine(value) else "")


if __name__ == "__main__":
    FILE.write_text("".join(f"{line}\n" for line in lines()))
