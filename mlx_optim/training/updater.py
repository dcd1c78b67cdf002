"""RETURNN's `Updater`: an optimizer, its learning rate and gradient transforms from one config."""

import math
import os
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from mlx_optim import checkpoint
from mlx_optim.core.diagnosis import Diagnosis
from mlx_optim.core.updatable import Updatable
from mlx_optim.errors import BuildError
from mlx_optim.options import checks
from mlx_optim.options.checks import checked, optional
from mlx_optim.options.types import canonical
from mlx_optim.quirks.tracing import is_placeholder
from mlx_optim.registry import get_optimizer
from mlx_optim.schedules.rates import Rates
from mlx_optim.schedules.stateful import Stateful
from mlx_optim.training.blacklist import BLACKLIST, Undecayed
from mlx_optim.training.config import Config, other_keys
from mlx_optim.training.driver_options import add_driver_options, averaged, flush
from mlx_optim.training.loss_scaler import LossScaler
from mlx_optim.training.unapplied import unapplied_keys
from mlx_optim.transforms import gradient_noise
from mlx_optim.tree.model import index_model
from mlx_optim.tree.paths import Tree, dotted

__all__ = ["Updater", "gradient_noise_"]


class Updater(Stateful):
    """Trains `network` as a RETURNN config says. The constructor builds `optimizer`.

    Args:
        config: A mapping, of which these keys are read:
            `optimizer`: an instance, or for `get_optimizer` a name, a class or
            `{"class": name, **options}`. Unless it is an instance, biases and the layers of
            `weight_decay_modules_blacklist` (norms and embeddings) get no weight decay.
            `learning_rate`: used unless `initial_learning_rate` or `optimizer` gives one.
            `dynamic_learning_rate`: gives the effective learning rate from the keywords
            `global_train_step`, `epoch`, `epoch_continuous` and `learning_rate`.
            `gradient_noise`, `gradient_clip`, `gradient_clip_global_norm`: applied in this order.
            `num_allowed_consec_invalid_gradient_steps`: skip non-finite steps, and raise
            `RuntimeError` after more than this many in a row. Counting them synchronises.
            One warning lists the other keys that would affect the update but are not applied.
        device: Ignored, since MLX's arrays belong to no device.
        initial_learning_rate: If left at 1.0, a learning rate in the config takes precedence.
    """

    _PROGRESS: ClassVar[dict[str, checks.Check]] = {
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
        initial_learning_rate: float = 1.0,
    ) -> None:
        self.network = network
        self._config = Config.read(config)
        self.learning_rate = checks.non_negative("initial_learning_rate", initial_learning_rate)
        self.global_train_step, self.epoch = 0, 1
        self.epoch_continuous: float | None = 0.0
        self._has_rate = self.learning_rate != 1.0
        self._schedule: Any = None
        if not self._has_rate and self._config.rates:
            if callable(rate := next(iter(self._config.rates.values()))):
                self._schedule = rate
            else:
                self.learning_rate = rate
        self._unknown_layers: list[str] = []
        self.create_optimizer()
        if unapplied := self._unapplied(config):
            warnings.warn(
                f"Updater does not apply {', '.join(unapplied)}. Options belong in the config's "
                "optimizer entry, and a schedule in dynamic_learning_rate; for accumulation or an "
                "average, wrap the optimizer. Leave out the keys that your own loop applies.",
                stacklevel=2,
            )

    def _unapplied(self, config: Mapping[str, Any]) -> list[str]:
        """The config keys that concern the update but were not applied."""
        entry, blacklist = self._config.optimizer, self._config.blacklist
        first = self._rates.parts()[0]
        in_use = first.lr if callable(getattr(first, "lr", None)) else self.learning_rate
        found = [repr(key) for key in unapplied_keys(other_keys(config), first)]
        found += self._config.bad_rates
        found += [
            f"{key!r} (the learning rate is {in_use!r})"
            for key, rate in self._config.rates.items()
            if not _is_same_lr(rate, in_use)
        ]
        if blacklist is not None and (
            isinstance(entry, Updatable)
            or (isinstance(entry, Mapping) and entry.get(BLACKLIST, blacklist) != blacklist)
        ):
            found.append(f"{BLACKLIST!r} (the optimizer entry decides what decays)")
        return found + [
            f"{layer!r} in {BLACKLIST} (no such layer is known)" for layer in self._unknown_layers
        ]

    def create_optimizer(self) -> None:
        """Rebuild the optimizer at the present learning rate. An instance in the config is kept."""
        config = self._config
        self._has_placeholder_rate = False
        built = config.optimizer if isinstance(config.optimizer, Updatable) else self._build()
        rate = self.learning_rate if self._has_rate else _learning_rate_of(built)
        effective = self._effective(learning_rate=rate)
        self._add_options(built)
        self.optimizer, self._rates = built, Rates(built)
        self.learning_rate = rate
        if self._has_rate or config.dynamic_learning_rate:  # otherwise keep any schedule
            self._assign(effective)
        self.updates, self.skipped_before_last_update = self._counts()

    def _add_options(self, optimizer: Updatable) -> None:
        guard = self._config.allowed_invalid_steps is not None
        add_driver_options("Updater", optimizer, self._config.transforms, guard)

    def _build(self) -> Updatable:
        entry = self._config.optimizer
        options = dict(entry) if isinstance(entry, Mapping) else {"class": entry}
        if "class" not in options:
            raise BuildError(f"The config's optimizer needs a 'class', but has {list(options)}.")
        name, blacklist = options.pop("class"), options.pop(BLACKLIST, self._config.blacklist)
        index = index_model(self.network)
        undecayed, self._unknown_layers = Undecayed.within(index, blacklist)
        if not any(canonical(str(key).strip(), {"lr": None}) for key in options):
            is_scheduled = self._schedule is not None and not self._has_rate
            self._has_placeholder_rate = not (self._has_rate or self._config.rates)
            options["lr"] = self._schedule if is_scheduled else self.learning_rate
        optimizer = get_optimizer(name, None, options)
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
        self._has_rate = True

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
        return _learning_rate_of(self.optimizer)

    effective_learning_rate = property(get_effective_learning_rate)

    def step(self, gradients: Tree, *, grad_scaler: LossScaler | None = None) -> None:
        """Update the network. With `grad_scaler`, these are the gradients of its scaled loss.

        Inside `mx.compile`, invalid steps are counted by the next `set_current_train_step`.
        """
        self._add_options(self.optimizer)
        if grad_scaler is None:
            self.optimizer.update(self.network, gradients)
        else:
            grad_scaler.step(self.optimizer, self.network, gradients)
        self._check_invalid_steps()

    def flush(self) -> None:
        """Apply the micro-batches that an `Accumulate` has gathered, however few they are."""
        self._add_options(self.optimizer)
        flush(self.optimizer, self.network)
        self._check_invalid_steps()

    def diagnose(self, gradients: Tree) -> dict[str, Diagnosis]:
        """The optimizer's `diagnose`, for the update that `step` would make."""
        self._add_options(self.optimizer)
        return self.optimizer.diagnose(self.network, gradients)

    def averaged(self) -> AbstractContextManager[None]:
        """`with updater.averaged():` evaluates or saves the averaged weights, if there are any."""
        return averaged(self.optimizer, self.network)

    def save_optimizer(self, filename: str | os.PathLike[str]) -> None:
        """Write the optimizer's state and this updater's progress to one file."""
        checkpoint.save(filename, optimizer=self)

    def load_optimizer(self, filename: str | os.PathLike[str]) -> None:
        """Resume from a file that `save_optimizer` wrote."""
        checkpoint.load(filename, optimizer=self)

    def __repr__(self) -> str:
        return f"Updater({self.optimizer!r})"

    def _set_progress(self, **progress: Any) -> None:
        progress = checked(progress, self._PROGRESS)
        if "learning_rate" in progress or self._config.dynamic_learning_rate:
            self._assign(self._effective(**progress), base=progress.get("learning_rate"))
        vars(self).update(progress)

    def _assign(self, rate: float, base: float | None = None) -> None:
        """Set the learning rate. Groups are not tied to the placeholder 1.0, but await a `base`."""
        if self._has_placeholder_rate and base:
            self.optimizer.learning_rate, self._has_placeholder_rate = base, False
        if not self._has_placeholder_rate:
            self._rates.tie_unless_scheduled()
        self.optimizer.learning_rate = rate

    def _effective(self, **changes: Any) -> float:
        now = self._values(("global_train_step", "epoch", "epoch_continuous", "learning_rate"))
        now |= changes
        dynamic = self._config.dynamic_learning_rate
        rate = now["learning_rate"] if dynamic is None else dynamic(**now)
        return checks.non_negative("The result of dynamic_learning_rate", rate)

    def _restore(self, fields: dict[str, Any]) -> None:
        rate = fields.pop("effective_learning_rate")
        if not callable(getattr(self.optimizer, "lr", None)):
            is_based = self._config.rates and self._config.dynamic_learning_rate
            if is_based and self._rates.has_untied_groups():  # as in an earlier release's file
                self.optimizer.learning_rate = fields["learning_rate"]
            if rate != _learning_rate_of(self.optimizer):
                self._assign(rate)
        self._has_placeholder_rate &= fields["learning_rate"] == 1.0
        super()._restore(fields)

    def _counts(self) -> tuple[int, int]:
        return int(self.optimizer.step), int(self.optimizer.metrics.get("skipped_steps", 0))

    def _check_invalid_steps(self) -> None:
        allowed = self._config.allowed_invalid_steps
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


def _is_same_lr(one: Any, other: Any) -> bool:
    """Compare with a tolerance, because a wrapper reports its learning rate in float32."""
    if callable(one) or callable(other):
        return bool(one == other)
    return math.isclose(one, other, rel_tol=1e-6)


def _learning_rate_of(optimizer: Updatable) -> float:
    """The learning rate as assigned, if known: `learning_rate` is rounded to float32."""
    lr = getattr(optimizer, "lr", None)
    return lr if isinstance(lr, float) else float(optimizer.learning_rate)


def gradient_noise_(gradients: Tree, std: float) -> None:
    """Add `transforms.gradient_noise(std)` to a dict or list of gradients, in place."""
    index = index_model(gradients)
    positions = list(range(len(index.arrays)))
    index.require_writable(positions)
    index.write(positions, gradient_noise(std)(index.arrays))
