"""PyTorch's arithmetic, for the classes of `torch.optim` whose namesakes here have another.

Each keeps its namesake's `KIND` and slots, so it opens that class's files.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, replace
from functools import partial
from typing import Any, ClassVar

import mlx.core as mx

from mlx_optim import optimizers as ours
from mlx_optim.errors import BuildError, CheckpointError
from mlx_optim.optimizers.adafactor import _rms, last_axes
from mlx_optim.optimizers.newton_schulz import MATRIX, margin
from mlx_optim.rules import Decay, Optimizer, Outcome, Shape, Slots, Values, boundary, with_decay
from mlx_optim.state.store import Commit
from mlx_optim.storage.snapshot import Snapshot

FIXED_FLAGS = {"beta1": None, "scale_parameter": True, "relative_step": False, "warmup_init": False}
"""The options that PyTorch's Adafactor lacks, with the values that match it."""


class _FollowsItsFile(Optimizer):
    """Goes on with the arithmetic that a file was saved with, which in 0.1 was not PyTorch's."""

    _ARITHMETIC: ClassVar[dict[str, Any]]
    """The options that choose the arithmetic, with their values in a file that lacks them."""

    @classmethod
    def _saved_arithmetic(cls, saved: Mapping[str, Any]) -> dict[str, Any]:
        return {name: saved.get(name, absent) for name, absent in cls._ARITHMETIC.items()}

    def _prepare(self, snapshot: Snapshot) -> list[Commit]:
        if not snapshot.options or snapshot.kind != self.KIND:
            return super()._prepare(snapshot)
        saved = self._saved_arithmetic(snapshot.options)
        try:
            self._checked(self._settings.values | saved)
        except BuildError as error:
            raise CheckpointError(f"The saved options are not valid: {error}") from None
        own = {name: x for name, x in self._snapshot_header().options.items() if name in saved}
        others = {name: x for name, x in snapshot.options.items() if name not in saved}
        commits = super()._prepare(replace(snapshot, options=others | own))
        return [*commits, partial(self.configure, **saved)]


class TorchSgd(ours.Sgd):
    """The first gradient is not dampened."""

    KIND = ours.Sgd.KIND

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (self.momentum == 0 or self.dampening != 0):
            raise BuildError("In PyTorch's SGD, nesterov needs a momentum and no dampening.")

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, Any]:
        share = mx.where(t == 1, 1.0, o.dampening.complement)
        return {"dampening": Decay(1 - share, share)}


class TorchAdamax(ours.Adamax):
    """`eps` is inside the maximum: `u = max(β₂·u, |g| + ε)`. The slot `v` holds `u − ε`."""

    KIND = ours.Adamax.KIND

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, Any]:
        return super().coefficients(t, o) | {"eps_decay": o.betas[1].complement * o.eps}

    @classmethod
    def _decayed(cls, v: mx.array, o: Values) -> mx.array:
        return super()._decayed(v, o) - o.eps_decay  # type: ignore[no-any-return]


class TorchASGD(ours.ASGD):
    """Each step computes the next one's η, so a new `lr` applies a step later."""

    KIND = ours.ASGD.KIND
    RUNNING: ClassVar = {"next_eta": -1.0}  # negative until it is known

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, Any]:
        now, following = super().coefficients(t, o), super().coefficients(t + 1, o)
        eta = mx.where(o.next_eta < 0, now["eta"], o.next_eta)
        return now | {"eta": eta, "decay": o.lambd * eta, "next_eta": following["eta"]}


class TorchRAdam(_FollowsItsFile, ours.RAdam):
    """Its name brings `decoupled_weight_decay=False`."""

    KIND = ours.RAdam.KIND
    _ARITHMETIC: ClassVar = {"decoupled_weight_decay": True}


class TorchMuon(_FollowsItsFile, ours.Muon):
    """With `ns_dtype="bfloat16"`, which its name brings, it rounds before it normalises."""

    KIND = ours.Muon.KIND
    _ARITHMETIC: ClassVar = {"ns_dtype": "float32"}

    @classmethod
    def _normalised(cls, u: mx.array, o: Values) -> mx.array:
        if o.ns_dtype != "bfloat16" or not o.uses("eps"):
            return super()._normalised(u, o)
        u = _rounded(u)
        norm = margin(o.ns_coefficients) * mx.sqrt(mx.sum(mx.square(u), MATRIX, keepdims=True))
        return u / boundary(_rounded(mx.maximum(norm, o.eps)))


def _rounded(x: mx.array) -> mx.array:
    return x.astype(mx.bfloat16).astype(mx.float32)


class TorchAdafactor(_FollowsItsFile, ours.Adafactor):
    """`lr` has a ceiling, `eps[0]` is a floor, and weight decay is AdamW's.

        V = row ⊗ col / max(mean(row), eps[0]), from the means of g² over the last two axes
        u = g / max(√V, eps[0])
        a = min(lr, 1/√t)·max(eps[1], rms(p))
        p = p·(1 − lr·weight_decay) − a·u / max(1, rms(u) / clip_threshold)

    Args:
        as_in_pytorch: False gives `Adafactor`'s rule, as after loading a file of that class.
    """

    KIND = ours.Adafactor.KIND
    FLOAT32_EPS: ClassVar[float] = 2.0**-23
    """What None means as the first `eps`."""
    _ARITHMETIC: ClassVar = FIXED_FLAGS | {"as_in_pytorch": False}

    _: KW_ONLY
    as_in_pytorch: bool = True

    @classmethod
    def validate(cls, options: Mapping[str, Any]) -> None:
        for name, only in FIXED_FLAGS.items():
            if options["as_in_pytorch"] and options[name] != only:
                raise BuildError(f"PyTorch's Adafactor has no {name}. mlx_optim.Adafactor has.")
        super().validate(options)

    @classmethod
    def _saved_arithmetic(cls, saved: Mapping[str, Any]) -> dict[str, Any]:
        flags = super()._saved_arithmetic(saved)
        return flags | ({"lr": None} if flags["relative_step"] else {"warmup_init": False})

    @classmethod
    def _axes(cls, shape: Shape, o: Values) -> tuple[int, int]:
        return last_axes(shape) if o.as_in_pytorch else super()._axes(shape, o)

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, Any]:
        coefficients = super().coefficients(t, o)
        if o.as_in_pytorch:
            coefficients["step_size"] = mx.minimum(o.lr, mx.rsqrt(t))
            coefficients["decay"] = o.lr * o.weight_decay
        return coefficients

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        if not o.as_in_pytorch:
            return super().rule(g, p, s, o)
        squares = mx.square(g)
        if g.ndim >= 2:
            row = o.beta2.average(s["exp_avg_sq_row"], mx.mean(squares, axis=-1))
            col = o.beta2.average(s["exp_avg_sq_col"], mx.mean(squares, axis=-2))
            new = {"exp_avg_sq_row": row, "exp_avg_sq_col": col}
            mean = mx.maximum(mx.mean(row, axis=-1, keepdims=True), o.eps[0])
            root = mx.expand_dims(mx.sqrt(row / mean), -1) * mx.expand_dims(mx.sqrt(col), -2)
        else:
            new = {"exp_avg_sq": o.beta2.average(s["exp_avg_sq"], squares)}
            root = mx.sqrt(new["exp_avg_sq"])
        u = g / mx.maximum(root, o.eps[0])
        a = o.step_size * mx.maximum(o.eps[1], _rms(p))
        return with_decay(u * boundary(a / mx.maximum(1.0, _rms(u) / o.clip_threshold)), p, o), new


_ALL = (TorchAdafactor, TorchAdamax, TorchASGD, TorchMuon, TorchRAdam, TorchSgd)
RULES: dict[type[Optimizer], type[Optimizer]] = {getattr(ours, rule.KIND): rule for rule in _ALL}
"""The subclass that has PyTorch's arithmetic, for each class that does not."""
