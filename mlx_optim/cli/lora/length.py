"""Converts a run's iterations into epochs and updates, across changes of its batches' sizes."""

import math
from dataclasses import replace

from mlx_optim.cli.lora.batches import iterations_per_epoch
from mlx_optim.cli.lora.examples import Examples
from mlx_optim.cli.lora.settings import Settings, Values
from mlx_optim.run import Folder


class Length:
    def __init__(self, examples: Examples, settings: Settings, folder: Folder) -> None:
        done, steps = folder.start.iteration, settings.grad_accumulation_steps
        saved: Values = folder.start.extra if folder.start.file else {"settings": vars(settings)}
        sizes = {key: saved["settings"][key] for key in ("batch_size", "grad_accumulation_steps")}
        earlier = replace(settings, **sizes)
        self._steps, self._per_epoch = steps, iterations_per_epoch(examples, settings)
        change = done * (1 / iterations_per_epoch(examples, earlier) - 1 / self._per_epoch)
        self.epoch_offset: float = saved.get("epoch_offset", 0.0) + change
        """The epochs that the count lacks because earlier iterations had other sizes."""
        self.schedule_offset: int = saved.get("schedule_offset", 0)
        """What to add to an iteration for it to count updates of today's accumulation."""
        if earlier.grad_accumulation_steps != steps:
            updates = math.ceil((done + self.schedule_offset) / earlier.grad_accumulation_steps)
            self.schedule_offset = updates * steps - done

    def epochs_after(self, iterations: int) -> float:
        return self.epoch_offset + iterations / self._per_epoch

    def iterations_for(self, epochs: float) -> int:
        """Round up to a whole update."""
        iterations = (epochs - self.epoch_offset) * self._per_epoch + self.schedule_offset
        updates = math.ceil(round(iterations / self._steps, 6))  # 0.1 * 30 > 3
        return max(updates * self._steps - self.schedule_offset, 0)

    def scheduled(self, settings: Settings) -> Settings:
        """The settings with which a schedule ends with the run."""
        return replace(settings, iters=max(settings.iters + self.schedule_offset, 0))
