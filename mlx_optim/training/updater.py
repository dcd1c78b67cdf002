"""RETURNN's `Updater`: an optimizer, its learning rate and gradient transforms from one config."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

from mlx_optim import checkpoint
from mlx_optim.core.diagnosis import Diagnosis
from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import BuildError
from mlx_optim.options import checks
from mlx_optim.options.checks import checked, optional
from mlx_optim.quirks.tracing import is_placeholder
from mlx_optim.registry import get_optimizer
from mlx_optim.schedules.driven import DrivenOption
from mlx_optim.training.accumulate import Accumulate
from mlx_optim.training.blacklist import Undecayed
from mlx_optim.training.config import Config, refuse_unapplied
from mlx_optim.training.driver import Driver
from mlx_optim.training.loss_scaler import LossScaler
from mlx_optim.transforms import gradient_noise
from mlx_optim.tree.model import index_model
from mlx_optim.tree.paths import Tree, dotted


class Updater(Driver):
    """Trains `network` as a RETURNN config says. The constructor builds `optimizer`.

    Args:
        config: A mapping, of which these keys are read:
            `optimizer`: an instance, or for `get_optimizer` a name, a class or
            `{"class": name, **options}`. Unless it is an instance, biases and the layers of
            `weight_decay_modules_blacklist` (norms and embeddings) get no weight decay.
            `learning_rate`: a number or a schedule. With none anywhere, the optimizer's default.
            `accum_grad_multiple_step`: update once in this many steps, with their mean gradient.
            `dynamic_learning_rate`: gives the effective learning rate from the keywords
            `global_train_step`, `epoch`, `epoch_continuous` and `learning_rate`.
            `gradient_noise`, `gradient_clip`, `gradient_clip_global_norm`: applied in this order.
            `num_allowed_consec_invalid_gradient_steps`: skip non-finite steps, and raise
            `RuntimeError` after more than this many in a row. Counting them synchronises.
            Any other key that would affect the update is a `BuildError`.
        device: Ignored, since MLX's arrays belong to no device.
        initial_learning_rate: Replaces an instance's. RETURNN's default of 1.0 gives way to
            any other learning rate.
    """

    _PROGRESS: ClassVar = {
        "learning_rate": checks.non_negative,
        "effective_learning_rate": checks.non_negative,
        "global_train_step": checks.Integer(),
        "epoch": checks.Integer(),
        "epoch_continuous": optional(checks.non_negative),
        "updates": checks.Integer(),
        "skipped_before_last_update": checks.Integer(),
    }

    def __init__(
        self,
        *,
        config: Mapping[str, Any],
        network: Tree,
        device: Any = None,
        initial_learning_rate: float | None = None,
    ) -> None:
        initial = optional(checks.non_negative)("initial_learning_rate", initial_learning_rate)
        self._is_lr_set = initial not in (None, 1.0)
        self._config = read = Config(config, initial if self._is_lr_set else None)
        self._first_lr = initial if read.learning_rate is None else read.learning_rate
        self._transforms, self._needs_guard = read.transforms, read.allowed_invalid is not None
        self.network = network
        self.learning_rate: float = initial or 0.0
        self.global_train_step, self.epoch = 0, 1
        self.epoch_continuous: float | None = 0.0
        self.create_optimizer()

    def create_optimizer(self) -> None:
        """Rebuild the optimizer at the present learning rate. An instance in the config is kept."""
        config, entry = self._config, self._config.optimizer
        built = entry if isinstance(entry, Updatable) else self._build(entry)
        driven = DrivenOption(built)
        refuse_unapplied(config.other_keys, driven.parts()[0])
        if config.accumulation_steps > 1:
            if any(part._accumulates() for part in built._walk()):
                raise BuildError("The optimizer accumulates, so drop accum_grad_multiple_step.")
            built = Accumulate(built, config.accumulation_steps)
        lr = self.learning_rate if self._is_lr_set else driven.exact()
        effective = self._effective(learning_rate=lr)
        is_assigned = self._is_lr_set or config.dynamic_learning_rate  # otherwise keep any schedule
        if is_assigned or (config.learning_rate is not None and driven.assigned() is None):
            driven.check(effective)
        self._add_options(built)
        self.optimizer, self._driven, self.learning_rate = built, driven, lr
        self._awaits_lr = not self._is_lr_set and config.learning_rate is None
        if is_assigned:
            self._assign(effective)
        self.updates, self.skipped_before_last_update = self._counts()

    def _build(self, entry: Mapping[str, Any]) -> Updatable:
        options, index = dict(entry), index_model(self.network)
        undecayed = Undecayed.within(index, self._config.blacklist)
        if (lr := self.learning_rate if self._is_lr_set else self._first_lr) is not None:
            options["lr"] = lr
        optimizer = get_optimizer(options.pop("class"), None, options)
        paths = map(dotted, index.paths)
        if hasattr(optimizer, "weight_decay") and any(map(undecayed, paths)):
            optimizer.groups = [(undecayed, {"weight_decay": 0.0}), *dict(optimizer.groups).items()]
        return optimizer

    def get_optimizer(self) -> Updatable:
        """The same as `optimizer`."""
        return self.optimizer

    def set_learning_rate(self, value: float) -> None:
        """Set the base learning rate that `dynamic_learning_rate` gets, usually once an epoch."""
        self._set_progress(learning_rate=value)
        self._is_lr_set = True

    def set_current_train_step(
        self, *, global_train_step: int, epoch: int, epoch_continuous: float | None = None
    ) -> None:
        """Tell `dynamic_learning_rate` where training stands. Call it outside `mx.compile`."""
        self._check_invalid_steps()
        self._set_progress(
            global_train_step=global_train_step, epoch=epoch, epoch_continuous=epoch_continuous
        )

    def get_effective_learning_rate(self) -> float:
        """The learning rate that the optimizer is using."""
        return self._driven.exact()

    effective_learning_rate = property(get_effective_learning_rate)

    def step(self, gradients: Tree, *, grad_scaler: LossScaler | None = None) -> None:
        """Update the network. With `grad_scaler`, these are the gradients of its scaled loss.

        Inside `mx.compile`, invalid steps are counted by the next `set_current_train_step`.
        """
        with self._stepping():
            if grad_scaler is None:
                self.optimizer.update(self.network, gradients)
            else:
                grad_scaler.step(self.optimizer, self.network, gradients)

    def flush(self) -> None:
        """Apply the micro-batches that have been gathered, however few they are."""
        self._flush(self.network)

    def diagnose(self, gradients: Tree) -> dict[str, Diagnosis]:
        """The optimizer's `diagnose`, for the update that `step` would make."""
        self._add_options(self.optimizer)
        return self.optimizer.diagnose(self.network, gradients)

    def averaged(self) -> AbstractContextManager[None]:
        """`with updater.averaged():` evaluates or saves the averaged weights, if there are any."""
        return self.optimizer.averaged(self.network)

    def save_optimizer(self, filename: str | os.PathLike[str]) -> None:
        """Write the optimizer's state and this updater's progress to one file."""
        checkpoint.save(filename, optimizer=self)

    def load_optimizer(self, filename: str | os.PathLike[str]) -> None:
        """Resume from a file that `save_optimizer` wrote."""
        checkpoint.load(filename, optimizer=self)

    def __repr__(self) -> str:
        return f"Updater({self.optimizer!r})"

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        with super()._stepping():
            yield
        self._check_invalid_steps()

    def _set_progress(self, **progress: Any) -> None:
        progress = checked(progress, self._PROGRESS)
        if "learning_rate" in progress or self._config.dynamic_learning_rate:
            self._assign(self._effective(**progress), base=progress.get("learning_rate"))
        vars(self).update(progress)

    def _assign(self, rate: float, base: float | None = None) -> None:
        """Set the learning rate. Groups are not tied to a default one, but await a `base`."""
        self._driven.check(rate)
        if self._awaits_lr and base:
            self.optimizer.learning_rate, self._awaits_lr = base, False
        if not self._awaits_lr:
            self._driven.tie_unless_scheduled()
        self.optimizer.learning_rate = rate

    def _effective(self, **changes: Any) -> float:
        now = self._values(("global_train_step", "epoch", "epoch_continuous", "learning_rate"))
        now |= changes
        dynamic = self._config.dynamic_learning_rate
        rate = now["learning_rate"] if dynamic is None else dynamic(**now)
        return checks.non_negative("The result of dynamic_learning_rate", rate)

    def _restore(self, fields: dict[str, Any]) -> None:
        rate = fields.pop("effective_learning_rate")
        if self._driven.assigned() is not None and not self._driven.is_scheduled():
            is_based = not self._awaits_lr and self._config.dynamic_learning_rate
            if is_based and self._driven.parts_with_untied_groups():  # as in a file of 0.1
                self.optimizer.learning_rate = fields["learning_rate"]
            if rate != self._driven.exact():
                self._assign(rate)
        self._awaits_lr &= fields["learning_rate"] in (1.0, self.learning_rate)
        super()._restore(fields)

    def _counts(self) -> tuple[int, int]:
        return int(self.optimizer.step), int(self.optimizer.metrics.get("skipped_steps", 0))

    def _check_invalid_steps(self) -> None:
        allowed = self._config.allowed_invalid
        if allowed is None or is_placeholder(self.optimizer.step):
            return
        updates, skipped = self._counts()
        if updates != self.updates:
            self.updates, self.skipped_before_last_update = updates, skipped
        if (in_a_row := skipped - self.skipped_before_last_update) > allowed:
            raise RuntimeError(
                f"The gradients were not finite in {in_a_row} steps in a row, but "
                f"num_allowed_consec_invalid_gradient_steps is {allowed}. None of them was applied."
            )


def gradient_noise_(gradients: Tree, std: float) -> None:
    """Add `transforms.gradient_noise(std)` to a dict or list of gradients, in place."""
    index = index_model(gradients)
    positions = list(range(len(index.arrays)))
    index.require_writable(positions)
    index.write(positions, gradient_noise(std)(index.arrays))
