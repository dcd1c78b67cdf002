"""Parses YAML or JSON with limits on size and depth, so that later traversals stay cheap."""

import json
import re
from collections import Counter
from typing import Any

import yaml
from mlx_lm.lora import yaml_loader

from mlx_optim.errors import BuildError
from mlx_optim.storage.limits import check_nesting, too_deep
from mlx_optim.tree.paths import MAX_DEPTH

MOST_BYTES = 100_000
_MOST_VALUES = 5_000


def parsed(source: bytes, where: str) -> Any:
    if len(source) > MOST_BYTES:
        raise BuildError(f"{where} has more than {MOST_BYTES:,} bytes, the most for a config.")
    language = "JSON" if where.endswith(".json") else "YAML"
    try:
        if language == "JSON":  # YAML refuses its tabs, and misreads its escapes of emoji
            document = json.loads(source, object_pairs_hook=_dict)
            check_nesting(document, where, BuildError)
            return document
        if (root := (loader := yaml_loader(source)).get_single_node()) is None:
            return None
        _check_nodes(root, where)
        return loader.construct_document(root)
    except RecursionError:
        raise too_deep(where, BuildError) from None
    except BuildError:
        raise
    except (yaml.reader.ReaderError, UnicodeError) as error:
        raise BuildError(f"{where} is not plain text. Save it as UTF-8. ({error})") from None
    except (yaml.YAMLError, ValueError) as error:
        hint = ""
        if "\N{NO-BREAK SPACE}".encode() in source:
            hint = f"\nIt holds a no-break space, which {language} does not take for a space."
        elif isinstance(error, json.JSONDecodeError):
            hint = f", at {error.doc[error.pos :][:20]!r}. JSON has no comments or trailing commas."
        raise BuildError(f"{where} is not valid {language}: {error}{hint}") from None


def _dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated key, since both parsers would silently drop its first value."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it repeats the key {key!r}.")
    return dict(pairs)


def _check_nodes(root: Any, where: str) -> None:
    """Walk the document in order, with its aliases written out, until it passes a limit."""
    pending, values, characters = [(root, 0)], 0, 0
    while pending:
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise too_deep(where, BuildError)
        values += 1
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
            if re.fullmatch(r"0\d+|\d+(:\d+)+", node.value):  # YAML reads 010 as 8, and 1:30 as 90
                node.tag = yaml_loader.DEFAULT_SCALAR_TAG
        elif isinstance(node, yaml.MappingNode):
            _dict([(key.value, x) for key, x in node.value if isinstance(key, yaml.ScalarNode)])
            pending += [(x, depth + 1) for pair in reversed(node.value) for x in pair]
        else:
            pending += [(x, depth + 1) for x in reversed(node.value)]
        if values > _MOST_VALUES or characters > MOST_BYTES:
            raise BuildError(
                f"{where} has more than {_MOST_VALUES:,} keys and values or {MOST_BYTES:,} "
                "characters, with its aliases written out."
            )
