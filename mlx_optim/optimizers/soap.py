import mlx.core as mx

from mlx_optim.core.terms import DecoupledDecay, where_decaying
from mlx_optim.quirks.fusion import choose_on_cpu
from mlx_optim.rules import *

Bases = dict[int, mx.array]
"""An orthogonal matrix for each preconditioned axis."""


class SOAP(DecoupledDecay):
    """Adam in the eigenbases of Shampoo's preconditioner (Vyas et al. 2024, arXiv 2409.11321).

        m = β₁·m + (1 − β₁)·g
        v = β₂·v + (1 − β₂)·rotate(g)²
        p = (p − lr·rotate⁻¹(rotate(m) / (√v + ε)))·(1 − lr·weight_decay)

    Each axis keeps an average of the gradient's Gram matrix, and `rotate` turns that axis to the
    average's eigenvectors. As in the authors' code, a parameter's first update only computes the
    eigenvectors and leaves the parameter unchanged. Later, one power iteration refreshes them.

    The factorizations run on the CPU stream. So that steps between refreshes can omit them, your
    own `mx.compile` retraces each step of the first period. Once a step may be skipped on the
    device, as with `skip_nonfinite`, they run in every step, but are used only when due.

    Args:
        shampoo_beta: The decay of the Gram matrices, or None for β₂.
        precondition_frequency: The number of updates between refreshes.
        max_precond_dim: Longer axes are not rotated. An axis of length n keeps 8·n² bytes.
        precondition_1d: Rotate vectors too, rather than give them plain Adam.
        bias_correction: Multiply the step by `√(1 − β₂ᵏ) / (1 − β₁ᵏ)`, where `k = t − 1`.
    """

    STACKABLE = False

    lr: NonNegative = 3e-3
    betas: Betas = (0.95, 0.95)
    shampoo_beta: Beta | None = None
    eps: NonNegative = 1e-8
    weight_decay: Strength = 0.01
    precondition_frequency: Count = 10
    max_precond_dim: int = 10_000
    precondition_1d: bool = False
    bias_correction: bool = True

    @classmethod
    def slots(cls, shape: Shape, o: Values) -> dict[str, Slot]:
        slots = {"m": Slot.signed(shape), "v": Slot.non_negative(shape)}
        for axis in _rotated_axes(shape, o):
            square = (shape[axis], shape[axis])
            slots |= {f"gram{axis}": Slot.exact(square), f"basis{axis}": Slot.factorized(square)}
        return slots

    @classmethod
    def period(cls, o: Values) -> int:
        return int(o.precondition_frequency)

    @classmethod
    def coefficients(cls, t: mx.array, o: Values) -> dict[str, mx.array]:
        k = mx.maximum(t - 1, 1)
        correction = mx.sqrt(o.betas[1].bias(k)) / o.betas[0].bias(k) if o.bias_correction else 1
        return {
            "step_size": o.lr * correction,
            "decay": o.lr * o.weight_decay,
            "first": o.count == 1,
            "due": (o.count > 1) & ((o.count - 1) % o.precondition_frequency == 0),
        }

    @classmethod
    def rule(cls, g: mx.array, p: mx.array, s: Slots, o: Values) -> Outcome:
        bases = {axis: s[f"basis{axis}"] for axis in _rotated_axes(p.shape, o)}
        inverses = {axis: basis.T for axis, basis in bases.items()}
        m = o.betas[0].average(s["m"], g)
        v = o.betas[1].average(s["v"], mx.square(_rotate(g, bases)))
        u = _rotate(_rotate(m, bases) / (mx.sqrt(v) + o.eps), inverses)
        change = -(descent := o.step_size * u)
        if o.uses("weight_decay"):
            change = change - o.decay * where_decaying(p - descent, descent, p, o)
        if o.may_be_first:
            change, m, v = (mx.where(o.first, 0.0, x) for x in (change, m, v))

        slots = {}
        beta = o.shampoo_beta if o.uses("shampoo_beta") else o.betas[1]
        for axis, basis in bases.items():
            rows = g.swapaxes(0, axis).reshape(g.shape[axis], -1)
            gram = slots[f"gram{axis}"] = beta.average(s[f"gram{axis}"], rows @ rows.T)
            if o.may_be_due:
                basis, order = _refreshed(basis, gram, o.due)
                v = mx.take(v, order, axis)
            if o.may_be_first:
                basis = choose_on_cpu(o.first, _eigenvectors(gram, o.first), basis)
            if o.may_be_due or o.may_be_first:
                slots[f"basis{axis}"] = basis
        return change, slots | {"m": m, "v": v}


def _rotated_axes(shape: Shape, o: Values) -> list[int]:
    if len(shape) == 1 and not o.precondition_1d:
        return []
    return [axis for axis, length in enumerate(shape) if 1 < length <= o.max_precond_dim]


def _rotate(x: mx.array, bases: Bases) -> mx.array:
    for axis, basis in bases.items():
        x = (x.swapaxes(axis, -1) @ basis).swapaxes(axis, -1)
    return x


def _eigenvectors(gram: mx.array, wanted: mx.array) -> mx.array:
    """The eigenvectors as columns, in order of decreasing eigenvalue."""
    matrix = _for_lapack(gram, wanted)
    with mx.stream(mx.cpu):
        return mx.linalg.eigh(matrix, stream=mx.cpu)[1][:, ::-1]


def _refreshed(basis: mx.array, gram: mx.array, due: mx.array) -> tuple[mx.array, mx.array]:
    """If `due`, the basis after one power iteration, and the old index of each of its columns."""
    product = _for_lapack(gram @ basis, due)
    eigenvalues = mx.sum(basis * product, axis=0)
    order = mx.where(due, mx.argsort(-eigenvalues), mx.arange(len(basis), dtype=mx.uint32))
    orthogonal, _ = mx.linalg.qr(mx.take(product, order, axis=1), stream=mx.cpu)
    return choose_on_cpu(due, orthogonal, basis), order


def _for_lapack(matrix: mx.array, wanted: mx.array) -> mx.array:
    """Zero the non-finite elements, which could abort LAPACK.

    If the result is not `wanted`, zero the whole matrix, which is quick to factorize.
    """
    return mx.where(wanted & mx.isfinite(matrix), matrix, 0.0)
