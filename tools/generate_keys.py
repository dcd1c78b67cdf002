"""Writes the tables of keys in `docs/commands.md`, from the declarations of the settings."""

import json
from pathlib import Path

from mlx_optim.cli.lora.settings import GROUPS, KEYS, keys_of
from mlx_optim.cli.lora.spellings import SYNONYMS
from mlx_optim.run import RunConfig

PAGE = Path(__file__).parent.parent / "docs/commands.md"
START, END = "<!-- keys -->\n", "<!-- end of keys -->\n"
OF_THE_TRAINER = (
    "The [trainer](trainer.md)'s keys. A resume may change them, "
    "and inherits all but the last three."
)


def row(name):
    _, meaning, default = KEYS[name]
    shown = "" if default in (None, {}) else ": " + json.dumps(default).replace('"', "")
    synonyms = [x for key, each in SYNONYMS.items() if key.partition(".")[0] == name for x in each]
    if synonyms:
        meaning += ". Synonyms: " + ", ".join(f"`{x}`" for x in synonyms)
    return f"| `{name}{shown}` | {meaning} |"


def tables():
    lines = []
    for group in GROUPS:
        lines += [OF_THE_TRAINER if group is RunConfig else group.__doc__, ""]
        lines += ["| Key | Meaning |", "|---|---|", *map(row, keys_of(group)), ""]
    return START + "\n".join(lines) + END


if __name__ == "__main__":
    page = PAGE.read_text()
    PAGE.write_text(page.partition(START)[0] + tables() + page.partition(END)[2])
