"""Parses YAML with limits on size and depth, so that later traversals stay cheap."""

from typing import Any

import yaml
from mlx_lm.lora import yaml_loader

from mlx_optim.cli.lora.nesting import DEEPEST, too_deep
from mlx_optim.errors import BuildError

MOST_BYTES = 100_000
_MOST_VALUES = 5_000


def parsed(source: bytes, where: str) -> Any:
    if len(source) > MOST_BYTES:
        raise BuildError(f"{where} has more than {MOST_BYTES:,} bytes, the most for a config.")
    try:
        return _Loader(source, where).get_single_data()
    except BuildError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        unseen = "\N{NO-BREAK SPACE}".encode() in source
        hint = "\nIt holds a no-break space, which YAML does not take for a space." * unseen
        raise BuildError(f"{where} is not valid YAML: {error}{hint}") from None


class _Loader(yaml_loader):  # type: ignore[misc]
    """mlx-lm's safe loader, with limits that count aliases expanded, and no duplicate keys."""

    def __init__(self, source: bytes, where: str) -> None:
        super().__init__(source)
        self._where, self._depth, self._values, self._characters = where, 0, 0, 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        if self._depth > DEEPEST:
            raise too_deep(self._where)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._count(node, self._depth, with_children=is_alias)
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
        return node

    def _count(self, node: Any, depth: int, with_children: bool) -> None:
        if depth > DEEPEST or node.end_mark is None:  # no end mark: the alias is recursive
            raise too_deep(self._where)
        self._values += 1
        if isinstance(node, yaml.ScalarNode):
            self._characters += len(node.value)
        elif with_children:
            is_mapping = isinstance(node, yaml.MappingNode)
            for child in (x for pair in node.value for x in pair) if is_mapping else node.value:
                self._count(child, depth + 1, with_children)
        if self._values > _MOST_VALUES or self._characters > MOST_BYTES:
            raise BuildError(
                f"{self._where} has more than {_MOST_VALUES:,} keys and values or {MOST_BYTES:,} "
                "characters, with its aliases written out."
            )


def _refuse_repeated_keys(node: Any) -> None:
    """Raise on a duplicate key, since YAML would silently drop the first value."""
    seen = set()
    for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
        if key.value in seen:
            raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}.")
        seen.add(key.value)
