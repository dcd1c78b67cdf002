"""A run's counters, which are saved in its checkpoints."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Tally:
    iteration: int = 0
    trained_tokens: int = 0
    """The sum of the batches' sizes, in whatever unit. Checkpoints have it under this name."""
    skipped_in_a_row: int = 0
    tensors_skipped_in_a_row: dict[str, int] = field(default_factory=dict)
    unreported: list[tuple[float, int, float]] = field(default_factory=list)
    """The loss, the size and the seconds of each iteration since the last report."""

    def add(self, loss: float, size: int, seconds: float) -> None:
        self.iteration += 1
        self.trained_tokens += size
        self.unreported.append((loss, size, seconds))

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

    def report(self, unit: str, last_loss: list[float]) -> dict[str, Any]:
        """Sum up the iterations since the last report, but for non-finite and empty batches.

        If all were empty, they end a short update, and `last_loss` is from that update.
        """
        losses, sizes, seconds = zip(*self.unreported)
        self.unreported = []
        counted = [x for x, size in zip(losses, sizes) if size] or last_loss
        finite = list(filter(math.isfinite, counted)) or [math.nan]
        return {
            "iteration": self.iteration,
            "train_loss": sum(finite) / len(finite),
            "iterations_per_second": len(seconds) / sum(seconds),
            f"{unit}_per_second": sum(sizes) / sum(seconds),
            f"trained_{unit}": self.trained_tokens,
        }

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        counters = {name: x for name, x in state.items() if name != "records"}  # of layouts 1 and 2
        vars(self).update(vars(Tally(**counters)))
