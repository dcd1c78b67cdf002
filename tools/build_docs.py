"""Writes the API reference to `build/api`, from the docstrings, with pdoc.

pdoc shows what a class statement holds. Our public classes also get members from internal bases,
and their constructors from their options, so each class is completed before it is rendered.
"""

import inspect
import shutil
from pathlib import Path
from types import ModuleType

from pdoc import doc, render

import mlx_optim

FOLDER = Path(__file__).parent.parent / "build/api"
RULE = set(dir(mlx_optim.Optimizer)) - set(dir(mlx_optim.Updatable))


def public_modules(module=mlx_optim):
    yield module
    for name in module.__all__:
        if isinstance(value := getattr(module, name), ModuleType):
            yield from public_modules(value)


def complete(page, public):
    """Show a class as its user sees it: `public` maps each public class to its module and name."""
    cls = page.obj
    bases = [base for base in cls.__mro__[1:] if base in public or issubclass(base, Exception)]
    nearest = [b for b in bases if not any(b in other.__mro__[1:] for other in bases)]
    places = [public.get(base, (base.__module__, base.__name__)) for base in nearest]
    page.bases = [(module, name, name) for module, name in places]

    def is_shown(name):
        owner = next((base for base in cls.__mro__ if name in vars(base)), cls)
        if name in getattr(cls, "_options", ()):  # the constructor has them
            return False
        if name == "KIND":  # every subclass gets a copy
            return not bases
        if mlx_optim.Optimizer in bases and name in RULE:  # described once, under `Optimizer`
            return False
        return owner.__module__.startswith("mlx_optim") and not any(
            issubclass(base, owner) for base in nearest
        )

    page.own_members = [m for name, m in page.members.items() if name[0] != "_" and is_shown(name)]
    constructor = page.members.get("__init__")
    if isinstance(constructor, doc.Function) and inspect.isfunction(cls.__init__):
        if signature := getattr(cls, "__signature__", None):
            constructor.signature_without_self = constructor.signature.replace(
                parameters=signature.parameters.values()
            )
        page.own_members.insert(0, constructor)


def main():
    modules = {module.__name__: doc.Module(module) for module in public_modules()}
    classes = [m for module in modules.values() for m in module.own_members if m.kind == "class"]
    public = {page.obj: (page.modulename, page.qualname) for page in reversed(classes)}
    for page in classes:
        complete(page, public)
    # The builders are long and all alike, so they follow the optimizers.
    modules["mlx_optim"].flattened_own_members.sort(key=lambda m: m.name.endswith("Builder"))

    render.configure(docformat="google", show_source=False)
    files = {
        f"{name.replace('.', '/')}.html": render.html_module(module, modules)
        for name, module in modules.items()
    }
    files |= {"index.html": render.html_index(modules), "search.js": render.search_index(modules)}
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name, text in files.items():
        (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
        (FOLDER / name).write_text(text, encoding="utf-8")
    print(f"Open {FOLDER / 'index.html'}")


if __name__ == "__main__":
    main()
