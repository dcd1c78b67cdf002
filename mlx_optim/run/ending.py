"""What a run says at its end, and with which error."""

import sys
from typing import TYPE_CHECKING

from mlx_optim.core.averaging import AveragingOptimizer
from mlx_optim.run.best import Score
from mlx_optim.run.files import last_until
from mlx_optim.run.health import Health
from mlx_optim.training import Ema

if TYPE_CHECKING:
    from mlx_optim.run.trainer import Trainer


def conclude(
    trainer: "Trainer", health: Health, best: Score | None, status: int, failure: str | None
) -> None:
    """`status` is the exit status of any signal, and `failure` the reason for any other stop."""
    done, folder, config, say = trainer.iteration, trainer.folder, trainer.config, trainer.ranks.say
    stopped_early = not (status or failure) and health.has_waited(config.early_stopping_patience)
    has_failed = failure or (not status and health.has_diverged(done, stopped_early))
    problems, last_lines = [], []
    if failure:
        problems.append(
            f"Stopped at iteration {done}, after {failure}, and the run is saved in "
            f"{folder.path}. If the examples named above are sound, it has diverged."
        )
    elif status:
        say(f"Saved iteration {done} in {folder.path}. Add {folder.spelling('resume')} to go on.")
    else:
        if stopped_early and done < config.iters:
            say(f"Stopped early: no new best in {health.validations_without_best} validations.")
        averages = any(isinstance(x, Ema | AveragingOptimizer) for x in trainer.optimizer._walk())
        what = "averaged weights" if averages else "weights"
        say(f"The {what} after iteration {done} are in {folder.weights}.")
    if (trouble := health.trouble(done)) and (has_failed or not stopped_early):
        problems.append(trouble)
    if problems and trainer.ranks.is_first:
        good = last_until(health.last_good_iteration(), folder._checkpoints())
        problems.append(trainer.how_to_go_back(good))
    prefers_best = best and (problems or stopped_early)
    if not status and (prefers_best or not problems):
        last_lines += trainer.how_to_use(folder.best.path if prefers_best else folder.path)
    if best:
        later = "" if health.validated_at == done else " The latest were not validated."
        last_lines.append(
            f"The best weights are in {folder.best.path}: those after iteration "
            f"{best.iteration}, with a validation loss of {best.loss:.3f}.{later}"
        )
    if has_failed:
        raise FloatingPointError("\n".join(problems + last_lines))
    if problems:
        say("mlx_optim: " + "\n".join(problems), sys.stderr)
    for line in last_lines:
        say(line)
    if status:
        raise SystemExit(status)
