"""`X.builder`. Its stub tells a type checker the builder of each built-in optimizer."""

from dataclasses import MISSING, field
from typing import Any

from mlx_optim.core.builder import Builder, Field


class BuilderOf:
    """The builder class of an optimizer class. One that has none gets one from its options."""

    def __get__(self, instance: object, owner: Any) -> type:
        if known := Builder._by_optimizer.get(owner):
            return known
        fields = {
            name: field(default=MISSING if p.default is p.empty else p.default)
            for name, p in owner._signature.parameters.items()
        }
        body = fields | {"__annotations__": dict.fromkeys(fields, Field[Any])}
        return type(f"{owner.__name__}Builder", (Builder,), body, builds=owner)
