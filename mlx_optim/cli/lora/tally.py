"""The counts of a run, which a checkpoint carries over."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Tally:
    iteration: int = 0
    trained_tokens: int = 0
    skipped_in_a_row: int = 0
    records: int = 0
    """The lines of the log."""
    unreported: list[tuple[float, int, float]] = field(default_factory=list)
    """The loss, the tokens and the seconds of each iteration since the last report."""

    def add(self, loss: float, tokens: int, seconds: float) -> None:
        self.iteration += 1
        self.trained_tokens += tokens
        self.unreported.append((loss, tokens, seconds))

    def summary(self) -> dict[str, Any]:
        """Under mlx-lm's names. One skipped batch does not hide the loss of the others."""
        losses, tokens, seconds = zip(*self.unreported)
        finite = list(filter(math.isfinite, losses)) or [math.nan]
        return {
            "iteration": self.iteration,
            "train_loss": sum(finite) / len(finite),
            "iterations_per_second": len(seconds) / sum(seconds),
            "tokens_per_second": sum(tokens) / sum(seconds),
            "trained_tokens": self.trained_tokens,
        }

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Tally(**state)))
