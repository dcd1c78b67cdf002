"""The Metal syntax for each operation of a generated kernel."""

from mlx_optim.kernels.gpu.source import VECTOR, Dialect
from mlx_optim.kernels.render import FUNCTIONS, calls

# Metal lacks these functions. The others use `metal::precise`, since the default is fast math.
_LACKING = ("expm1", "log1p", "erf")

METAL = Dialect(
    name="Metal",
    constructor="metal_kernel",
    most_buffers=31,
    spellings=calls("metal::precise::{}", [name for name in FUNCTIONS if name not in _LACKING])
    | {
        "prologue": "",
        "column": "thread_position_in_grid.x",
        "row": "thread_position_in_grid.y",
        "threads": "threads_per_grid.x",
        "scalar": "{0}",
        "bits_as": "as_type<{type}>({0})",
        "half_bits": "uint(as_type<ushort>({0}))",
        "as_bfloat16": "as_type<bfloat16_t>(ushort({0}))",
        "as_float16": "as_type<float16_t>(ushort({0}))",
        "from_float16": "float(as_type<half>(ushort({0})))",
        "to_float16": "uint(as_type<ushort>(half({0})))",
        # A view may start at any element, so a pointer is never cast to a vector type. As in MLX's
        # own kernels, the compiler is left to join the neighbouring accesses.
        "load": " ".join(f"{{0}}[{k}] = {{1}}[{k}];" for k in range(VECTOR)),
        "store": " ".join(f"{{1}}[{k}] = {{0}}[{k}];" for k in range(VECTOR)),
        "exchange": "simd_shuffle_xor({0}, ushort({1}))",
        "simd_sum": "simd_sum({0})",
    },
)
