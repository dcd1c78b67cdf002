"""What each class of `torch.optim` keeps for a parameter, and which options it has."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mlx_optim import optimizers as ours
from mlx_optim.core.optimizer import Optimizer
from mlx_optim.kernels.rule import Slots
from mlx_optim.registry.torch_state.parameters import Parameter

Options = Mapping[str, Any]
State = Mapping[str, Any]
"""One parameter's entry in PyTorch's `state`."""


@dataclass(frozen=True)
class TorchClass:
    """The methods get a parameter's options by PyTorch's names, and its slots in float32."""

    name: str
    kind: type[Optimizer]
    options: str
    """The names of the options that affect results, separated by spaces."""
    keys: Mapping[str, str]
    """PyTorch's name for each slot."""
    implied: Options = field(default_factory=dict)
    """Options that only our class has, with the values that match PyTorch's behaviour."""
    has_step: bool = True
    has_state_at_start: bool = False

    def slots_from(self, state: State, names: list[str], p: Parameter, o: Options) -> Slots:
        return {n: p.in_mlx_order(p.read(state, self.keys[n], p.torch_shape)) for n in names}

    def state_from(self, slots: Slots, count: int, p: Parameter, o: Options) -> dict[str, Any]:
        state = {key: p.in_torch_order(slots[n]) for n, key in self.keys.items() if n in slots}
        return ({"step": mx.array(float(count))} if self.has_step else {}) | state


class _AdaGrad(TorchClass):
    """PyTorch's sum starts at `initial_accumulator_value`, and ours at 0."""

    def slots_from(self, state: State, names: list[str], p: Parameter, o: Options) -> Slots:
        total = super().slots_from(state, names, p, o)["v"]
        return {"v": mx.maximum(total - o["initial_accumulator_value"], 0.0)}

    def state_from(self, slots: Slots, count: int, p: Parameter, o: Options) -> dict[str, Any]:
        return super().state_from({"v": slots["v"] + o["initial_accumulator_value"]}, count, p, o)


class _Adamax(TorchClass):
    """PyTorch's maximum includes `eps`."""

    def slots_from(self, state: State, names: list[str], p: Parameter, o: Options) -> Slots:
        slots = super().slots_from(state, names, p, o)
        return slots | {"v": mx.maximum(slots["v"] - o["eps"], 0.0)}

    def state_from(self, slots: Slots, count: int, p: Parameter, o: Options) -> dict[str, Any]:
        return super().state_from(slots | {"v": slots["v"] + o["eps"]}, count, p, o)


class _ASGD(TorchClass):
    """PyTorch stores the next step's coefficients."""

    def state_from(self, slots: Slots, count: int, p: Parameter, o: Options) -> dict[str, Any]:
        eta = o["lr"] / (1 + o["lambd"] * o["lr"] * count) ** o["alpha"]
        coefficients = {"eta": mx.array(eta), "mu": mx.array(1 / max(1, count - o["t0"]))}
        return super().state_from(slots, count, p, o) | coefficients


class _NAdam(TorchClass):
    def slots_from(self, state: State, names: list[str], p: Parameter, o: Options) -> Slots:
        product = p.read(state, "mu_product", ())
        return super().slots_from(state, names, p, o) | {"mu_product": product}

    def state_from(self, slots: Slots, count: int, p: Parameter, o: Options) -> dict[str, Any]:
        return super().state_from(slots, count, p, o) | {"mu_product": slots["mu_product"]}


class _Rprop(TorchClass):
    """PyTorch keeps the last gradient, and uses only its sign."""

    def slots_from(self, state: State, names: list[str], p: Parameter, o: Options) -> Slots:
        slots = super().slots_from(state, names, p, o)
        return slots | {"sign": mx.sign(slots["sign"])}


class _SparseAdam(TorchClass):
    def state_from(self, slots: Slots, count: int, p: Parameter, o: Options) -> dict[str, Any]:
        return super().state_from(slots, count, p, o) | {"step": count}


class _Adafactor(TorchClass):
    """PyTorch keeps the factors' axes of length 1."""

    def slots_from(self, state: State, names: list[str], p: Parameter, o: Options) -> Slots:
        if p.array.ndim < 2:
            return super().slots_from(state, names, p, o)
        *stack, rows, columns = p.torch_shape
        row = p.read(state, "row_var", (*stack, rows, 1))
        column = p.read(state, "col_var", (*stack, 1, columns))
        if p.is_transposed:
            row, column = _factors(p.in_mlx_order(_second_moment(row, column)))
        return {"exp_avg_sq_row": row.squeeze(-1), "exp_avg_sq_col": column.squeeze(-2)}

    def state_from(self, slots: Slots, count: int, p: Parameter, o: Options) -> dict[str, Any]:
        state = super().state_from(slots, count, p, o)
        if p.array.ndim < 2:
            return state
        row, column = slots["exp_avg_sq_row"][..., None], slots["exp_avg_sq_col"][..., None, :]
        if p.is_transposed:
            row, column = _factors(p.in_torch_order(_second_moment(row, column)))
        return state | {"row_var": row, "col_var": column}


def _second_moment(row: mx.array, column: mx.array) -> mx.array:
    mean = mx.mean(row, -2, keepdims=True)
    return mx.where(mean > 0, row / mean, 0.0) * column


def _factors(second_moment: mx.array) -> tuple[mx.array, mx.array]:
    warnings.warn(
        "Adafactor factors the last two axes, which for a convolution differ between PyTorch "
        "and MLX. Its second moment is factored anew, so its steps will differ.",
        stacklevel=2,
    )
    return mx.mean(second_moment, -1, keepdims=True), mx.mean(second_moment, -2, keepdims=True)


_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}
_ADAM = "lr betas eps weight_decay"
_AMSGRAD = _MOMENTS | {"v_max": "max_exp_avg_sq"}
_CORRECTED = {"bias_correction": True}

_ALL = (
    TorchClass(
        "Adadelta", ours.AdaDelta, "lr rho eps weight_decay", {"v": "square_avg", "u": "acc_delta"}
    ),
    _Adafactor(
        "Adafactor",
        ours.Adafactor,
        "lr beta2_decay eps d weight_decay",
        {"exp_avg_sq": "variance"},
        {"beta1": None, "scale_parameter": True, "warmup_init": False},
    ),
    _AdaGrad(
        "Adagrad",
        ours.AdaGrad,
        "lr lr_decay eps weight_decay initial_accumulator_value",
        {"v": "sum"},
        has_state_at_start=True,
    ),
    TorchClass("Adam", ours.Adam, f"{_ADAM} amsgrad", _AMSGRAD, _CORRECTED),
    TorchClass("AdamW", ours.AdamW, f"{_ADAM} amsgrad", _AMSGRAD, _CORRECTED),
    _Adamax("Adamax", ours.Adamax, _ADAM, {"m": "exp_avg", "v": "exp_inf"}, _CORRECTED),
    _ASGD("ASGD", ours.ASGD, "lr lambd alpha t0 weight_decay", {"average": "ax"}),
    TorchClass(
        "LBFGS",
        ours.LBFGS,
        "lr max_iter max_eval tolerance_grad tolerance_change history_size line_search_fn",
        {},
    ),
    TorchClass(
        "Muon",
        ours.Muon,
        "lr weight_decay momentum nesterov ns_coefficients eps ns_steps adjust_lr_fn",
        {"v": "momentum_buffer"},
        {"decoupled_weight_decay": True},
        has_step=False,
    ),
    _NAdam("NAdam", ours.NAdam, f"{_ADAM} momentum_decay decoupled_weight_decay", _MOMENTS),
    TorchClass("RAdam", ours.RAdam, _ADAM, _MOMENTS, {"degenerated_to_sgd": True}),
    TorchClass(
        "RMSprop",
        ours.RmsProp,
        "lr momentum alpha eps centered weight_decay",
        {"v": "square_avg", "velocity": "momentum_buffer", "mean": "grad_avg"},
    ),
    _Rprop("Rprop", ours.Rprop, "lr etas step_sizes", {"sign": "prev", "step_size": "step_size"}),
    TorchClass(
        "SGD",
        ours.Sgd,
        "lr momentum dampening weight_decay nesterov",
        {"v": "momentum_buffer"},
        has_step=False,
    ),
    _SparseAdam("SparseAdam", ours.SparseAdam, "lr betas eps", _MOMENTS),
)

BY_KIND = {each.kind.KIND: each for each in _ALL}
