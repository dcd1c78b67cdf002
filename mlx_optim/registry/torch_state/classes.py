"""What each class of `torch.optim` keeps for a parameter, and which options it has."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx

from mlx_optim import optimizers as ours
from mlx_optim.core.optimizer import Optimizer
from mlx_optim.kernels.rule import Slots
from mlx_optim.optimizers.adafactor import last_axes
from mlx_optim.options.settings import COMMON
from mlx_optim.registry.pytorch import DECOUPLED, SPELLINGS
from mlx_optim.registry.pytorch_rules import FIXED_FLAGS
from mlx_optim.registry.torch_state.parameters import Parameter

Options = Mapping[str, Any]
State = Mapping[str, Any]
"""One parameter's entry in PyTorch's `state`."""

_ONLY_OURS = (*COMMON, "cautious", "cautious_decay", "relative_step", "batch_axes", "ns_dtype")
_SCALARS = ("mu_product", "next_eta")
_IMPLIED = FIXED_FLAGS | {"bias_correction": True, "degenerated_to_sgd": True}


@dataclass(frozen=True)
class TorchClass:
    """The methods get a parameter's options by PyTorch's names, and its slots in float32."""

    name: str
    kind: type[Optimizer]
    keys: Mapping[str, str]
    """PyTorch's name for each slot and running scalar."""
    has_step: bool = True
    added_to_v: str | None = None
    """The option that PyTorch's second moment includes, and that ours leaves out."""

    @cached_property
    def implied(self) -> Options:
        """Options that only our class has, with the values that match PyTorch's behaviour."""
        implied = _IMPLIED | ({DECOUPLED: True} if self.kind is ours.Muon else {})
        names = (name for name in self.kind._options if name not in _ONLY_OURS)
        return {name: implied[name] for name in names if name in implied}

    @cached_property
    def options(self) -> list[str]:
        """PyTorch's names of the options that affect results."""
        spelt = {own: theirs for theirs, own in SPELLINGS.get(self.kind, {}).items()}
        shared = (name for name in self.kind._options if name not in (*_ONLY_OURS, *self.implied))
        return [spelt.get(name, name).replace("epsilon", "eps") for name in shared]

    def slots_from(self, state: State, names: list[str], p: Parameter, o: Options) -> Slots:
        slots = {
            name: p.read(state, self.keys[name], ())
            if name in _SCALARS
            else p.in_mlx_order(p.read(state, self.keys[name], p.torch_shape))
            for name in names
        }
        if self.added_to_v:
            slots["v"] = mx.maximum(slots["v"] - o[self.added_to_v], 0.0)
        if self.kind is ours.Rprop:  # PyTorch keeps the last gradient, and uses only its sign
            slots["sign"] = mx.sign(slots["sign"])
        return slots

    def state_from(self, slots: Slots, count: int, p: Parameter, o: Options) -> dict[str, Any]:
        if self.added_to_v:
            slots = slots | {"v": slots["v"] + o[self.added_to_v]}
        step = count if self.kind is ours.SparseAdam else mx.array(float(count))
        return ({"step": step} if self.has_step else {}) | {
            key: slots[name] if name in _SCALARS else p.in_torch_order(slots[name])
            for name, key in self.keys.items()
            if name in slots
        }


class _ASGD(TorchClass):
    """PyTorch stores the next step's coefficients."""

    def state_from(self, slots: Slots, count: int, p: Parameter, o: Options) -> dict[str, Any]:
        if (eta := float(slots.get("next_eta", -1))) < 0:
            eta = o["lr"] / (1 + o["lambd"] * o["lr"] * count) ** o["alpha"]
        coefficients = {"eta": mx.array(eta), "mu": mx.array(1 / max(1, count - o["t0"]))}
        return super().state_from(slots, count, p, o) | coefficients


class _Adafactor(TorchClass):
    """PyTorch keeps the factors' axes of length 1."""

    def slots_from(self, state: State, names: list[str], p: Parameter, o: Options) -> Slots:
        if p.array.ndim < 2:
            return super().slots_from(state, names, p, o)
        *stack, rows, columns = p.torch_shape
        row = p.read(state, "row_var", (*stack, rows, 1))
        column = p.read(state, "col_var", (*stack, 1, columns))
        if p.is_transposed:
            row, column = _factors(p.in_mlx_order(_second_moment(row, column, -2)))
        return {"exp_avg_sq_row": row.squeeze(-1), "exp_avg_sq_col": column.squeeze(-2)}

    def state_from(self, slots: Slots, count: int, p: Parameter, o: Options) -> dict[str, Any]:
        state = super().state_from(slots, count, p, o)
        if p.array.ndim < 2:
            return state
        shape = p.array.shape
        down, across = last_axes(shape)
        if len(shape) > 2 and not ours.Adafactor._flags_for(shape, slots):
            down, across = ours.Adafactor._factored_axes(shape)
        row = mx.expand_dims(slots["exp_avg_sq_row"], across)
        column = mx.expand_dims(slots["exp_avg_sq_col"], down)
        if p.is_transposed or (down, across) != last_axes(shape):
            row, column = _factors(p.in_torch_order(_second_moment(row, column, down)))
        return state | {"row_var": row, "col_var": column}


def _second_moment(row: mx.array, column: mx.array, down: int) -> mx.array:
    mean = mx.mean(row, down, keepdims=True)
    return mx.where(mean > 0, row / mean, 0.0) * column


def _factors(second_moment: mx.array) -> tuple[mx.array, mx.array]:
    warnings.warn(
        "For a convolution or a stack, Adafactor's factors are over other axes in PyTorch than "
        "here. Its second moment is factored anew, so its steps will differ.",
        stacklevel=2,
    )
    return mx.mean(second_moment, -1, keepdims=True), mx.mean(second_moment, -2, keepdims=True)


_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}
_AMSGRAD = _MOMENTS | {"v_max": "max_exp_avg_sq"}
_RMSPROP = {"v": "square_avg", "velocity": "momentum_buffer", "mean": "grad_avg"}

_ALL = (
    TorchClass("Adadelta", ours.AdaDelta, {"v": "square_avg", "u": "acc_delta"}),
    _Adafactor("Adafactor", ours.Adafactor, {"exp_avg_sq": "variance"}),
    TorchClass("Adagrad", ours.AdaGrad, {"v": "sum"}, added_to_v="initial_accumulator_value"),
    TorchClass("Adam", ours.Adam, _AMSGRAD),
    TorchClass("AdamW", ours.AdamW, _AMSGRAD),
    TorchClass("Adamax", ours.Adamax, {"m": "exp_avg", "v": "exp_inf"}, added_to_v="eps"),
    _ASGD("ASGD", ours.ASGD, {"average": "ax", "next_eta": "eta"}),
    TorchClass("LBFGS", ours.LBFGS, {}),
    TorchClass("Muon", ours.Muon, {"v": "momentum_buffer"}, has_step=False),
    TorchClass("NAdam", ours.NAdam, _MOMENTS | {"mu_product": "mu_product"}),
    TorchClass("RAdam", ours.RAdam, _MOMENTS),
    TorchClass("RMSprop", ours.RmsProp, _RMSPROP),
    TorchClass("Rprop", ours.Rprop, {"sign": "prev", "step_size": "step_size"}),
    TorchClass("SGD", ours.Sgd, {"v": "momentum_buffer"}, has_step=False),
    TorchClass("SparseAdam", ours.SparseAdam, _MOMENTS),
)

BY_KIND = {each.kind.KIND: each for each in _ALL}
