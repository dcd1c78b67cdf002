"""`best/`, the folder with the weights that had the lowest validation loss."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mlx_optim.errors import BuildError
from mlx_optim.run.files import last_until, link, numbered, numbered_file
from mlx_optim.storage.atomic import destination, replacing
from mlx_optim.storage.container import Reader, Writer

_EARLIER, _SCORE_KEY = "best.safetensors", "mlx_optim.best"


class Score(NamedTuple):
    iteration: int
    loss: float
    validation_id: str
    """Losses can be compared only if this is the same."""

    def metadata(self) -> dict[str, str]:
        return {"format": "mlx", _SCORE_KEY: json.dumps(self)}


class Best:
    """The file of weights holds its own score, so that a kill cannot part the two.

    An earlier best stays as a numbered file while there is a checkpoint whose best it was.
    """

    def __init__(self, run: Path, weights: str, config: str) -> None:
        self._run, self.path = run, run / "best"
        self._weights, self._config = self.path / weights, self.path / config
        self.config: Mapping[str, Any] = {}
        """Any JSON that it takes to open the weights."""

    def score(self) -> Score | None:
        """None if there is no file, or one that no run wrote."""
        with suppress(OSError, ValueError, KeyError, TypeError), self._weights.open("rb") as file:
            return Score(*json.loads(Reader(file).metadata[_SCORE_KEY]))
        return None

    def files(self) -> list[Path]:
        """Those in `best/`."""
        return list(filter(Path.exists, [self._weights, self._config])) if self.score() else []

    def refuse_other_files(self) -> None:
        if self.path.is_file() or (self._weights.exists() and not self.score()):
            raise BuildError(
                f"The run keeps its best weights in {self.path}, which holds something else. "
                "Move that away."
            )

    def save(self, weights: Writer, checkpoint: int | None) -> None:
        """`checkpoint` is the iteration of the latest one."""
        self.path.mkdir(exist_ok=True)
        if (old := self.score()) and checkpoint is not None and old.iteration <= checkpoint:
            link(self._weights, numbered_file(self._run, old.iteration, _EARLIER))
        if self.config:
            with replacing(destination(self._config)) as file:
                file.write(json.dumps(self.config, indent=4).encode())
        with replacing(destination(self._weights)) as file:
            weights.write(file)

    def rewind(self, iteration: int) -> None:
        """Put back the best of the run up to this iteration."""
        earlier = self.earlier()
        if (score := self.score()) and score.iteration > iteration:
            if (at := last_until(iteration, earlier)) is not None:
                link(earlier[at], destination(self._weights))
            else:
                self._weights.unlink()
                self._config.unlink(missing_ok=True)
        score = self.score()
        for at, file in earlier.items():
            if score is None or at >= score.iteration:
                file.unlink()

    def prune(self, checkpoints: Iterable[int]) -> None:
        """Delete the earlier bests that none of these checkpoints would go back to."""
        earlier = self.earlier()
        versions = [*earlier, score.iteration] if (score := self.score()) else earlier
        for at in earlier.keys() - {last_until(each, versions) for each in checkpoints}:
            earlier[at].unlink()

    def earlier(self) -> dict[int, Path]:
        return numbered(self._run, _EARLIER)
