"""A run's counters, which are saved in its checkpoints."""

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
    """The number of lines in the log."""
    unreported: list[tuple[float, int, float]] = field(default_factory=list)
    """The loss, the tokens and the seconds of each iteration since the last report."""

    def add(self, loss: float, tokens: int, seconds: float) -> None:
        self.iteration += 1
        self.trained_tokens += tokens
        self.unreported.append((loss, tokens, seconds))

    def too_many_skips(self, most: int) -> str | None:
        """Return any reason to stop, and in that case reset the counts so the run can resume."""
        stuck = [name for name, skips in self.tensors_skipped_in_a_row.items() if skips >= most]
        if not stuck and self.skipped_in_a_row < most:
            return None
        self.skipped_in_a_row, self.tensors_skipped_in_a_row = 0, {}
        cause = f"{most} updates in a row with NaN or infinite gradients"
        if not stuck:
            return f"{cause}. None of them was applied"
        others = f" and {len(stuck) - 1} more" if stuck[1:] else ""
        return f"{cause} for {stuck[0]}{others}. Only the other tensors were updated"

    def summary(self, last_loss: list[float]) -> dict[str, Any]:
        """Return a report with mlx-lm's keys. The mean loss omits non-finite and empty batches.

        If all were empty, they end a short update, and `last_loss` is from that update.
        """
        losses, tokens, seconds = zip(*self.unreported)
        counted = [x for x, count in zip(losses, tokens) if count] or last_loss
        finite = list(filter(math.isfinite, counted)) or [math.nan]
        return {
            "iteration": self.iteration,
            "train_loss": sum(finite) / len(finite),
            "iterations_per_second": len(seconds) / sum(seconds),
            "tokens_per_second": sum(tokens) / sum(seconds),
            "trained_tokens": self.trained_tokens,
        }

    def state_dict(self) -> dict[str, Any]:
        # Omit an empty `tensors_skipped_in_a_row`, which the layout 1 release cannot load.
        return {name: value for name, value in asdict(self).items() if value != {}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Tally(**state)))
