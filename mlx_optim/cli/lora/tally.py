"""The counts of a run, which a checkpoint carries over."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Tally:
    iteration: int = 0
    trained_tokens: int = 0
    skipped_in_a_row: int = 0
    tensors_skipped_in_a_row: dict[str, int] = field(default_factory=dict)
    records: int = 0
    """The lines of the log."""
    unreported: list[tuple[float, int, float]] = field(default_factory=list)
    """The loss, the tokens and the seconds of each iteration since the last report."""

    def add(self, loss: float, tokens: int, seconds: float) -> None:
        self.iteration += 1
        self.trained_tokens += tokens
        self.unreported.append((loss, tokens, seconds))

    def too_many_skips(self, most: int) -> str | None:
        """What stops the run, if anything. The counts then start again, for a run that resumes."""
        stuck = [name for name, skips in self.tensors_skipped_in_a_row.items() if skips >= most]
        if not stuck and self.skipped_in_a_row < most:
            return None
        self.skipped_in_a_row, self.tensors_skipped_in_a_row = 0, {}
        cause = f"{most} updates in a row with NaN or infinite gradients"
        if not stuck:
            return f"{cause}. None of them was applied"
        others = f" and {len(stuck) - 1} more" if stuck[1:] else ""
        return f"{cause} for {stuck[0]}{others}. Only the other tensors were updated"

    def summary(self) -> dict[str, Any]:
        """Under mlx-lm's names. A skipped or empty batch does not hide the loss of the others."""
        losses, tokens, seconds = zip(*self.unreported)
        finite = [x for x, count in zip(losses, tokens) if count and math.isfinite(x)] or [math.nan]
        return {
            "iteration": self.iteration,
            "train_loss": sum(finite) / len(finite),
            "iterations_per_second": len(seconds) / sum(seconds),
            "tokens_per_second": sum(tokens) / sum(seconds),
            "trained_tokens": self.trained_tokens,
        }

    def state_dict(self) -> dict[str, Any]:
        # The release that wrote layout 1 has no place for this count, and never has one to keep.
        return {name: value for name, value in asdict(self).items() if value != {}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Tally(**state)))
