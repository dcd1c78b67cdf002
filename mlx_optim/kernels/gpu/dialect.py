"""What Metal and CUDA spell differently, and how MLX passes arrays to a kernel."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import mlx.core as mx

from mlx_optim.kernels.program import REGISTERS, Unsupported
from mlx_optim.kernels.render import FUNCTIONS, Spellings, calls
from mlx_optim.precision.residual import HALF

THREADGROUP, SIMDGROUP, VECTOR = 256, 32, 4
FEW = 8
"""MLX puts an input with fewer elements in another address space, which makes another kernel."""


@dataclass(frozen=True, eq=False)
class Dialect:
    name: str
    constructor: str
    """The function in `mx.fast`."""
    most_buffers: int
    spellings: Spellings
    header: str = ""

    def spell(self, operation: str, *arguments: str, type: str = "") -> str:
        return self.spellings[operation].format(*arguments, type=type)

    def type_of(self, dtype: mx.Dtype) -> str:
        """The type that MLX gives an array's elements."""
        name = str(dtype).rpartition(".")[2]
        return {"float32": "float", "bool": "bool", **self.spellings}.get(name, f"{name}_t")

    def element(self, text: str, dtype: mx.Dtype) -> str:
        """An element of an array, as its register holds it."""
        if dtype not in HALF:
            return f"{REGISTERS[dtype]}({text})"
        return self.spell("half_bits", text) + (" << 16" if dtype == mx.bfloat16 else "")

    def kernel(
        self, inputs: Sequence[str], outputs: Sequence[str], lines: Sequence[str]
    ) -> Callable[..., Any]:
        """Build the kernel. Its source may use its `column` in the grid, and its row, `tensor`."""
        if len(inputs) + len(outputs) > self.most_buffers:
            raise Unsupported(f"it needs more than {self.name}'s {self.most_buffers} buffers")
        place = f"const uint column = {self.spell('column')}, tensor = {self.spell('row')};"
        source = "\n".join([self.spell("prologue"), place, *lines])
        name = "mlx_optim_" + hashlib.sha256(source.encode()).hexdigest()[:16]
        arguments = (name, list(inputs), list(outputs), source)
        # Create the kernel on its first call. That call is the trial, which catches any failure.
        made = cache(lambda: getattr(mx.fast, self.constructor)(*arguments, header=self.header))
        return lambda **call: made()(**call)


def filler(like: mx.array) -> mx.array:
    """A dummy for a buffer that the kernel never reads. MLX declares it with the type of `like`."""
    return _filler(like.dtype, like.ndim and min(like.size, FEW))


@cache
def _filler(dtype: mx.Dtype, size: int) -> mx.array:
    return mx.array([0] * size if size else 0, dtype)


def of_this_tensor(choices: Sequence[str]) -> str:
    """An expression for the choice that belongs to this row of the grid."""
    return "".join(f"tensor == {n} ? {x} : " for n, x in enumerate(choices[:-1])) + choices[-1]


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
        "rows": "threads_per_grid.y",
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


_CUDA_HEADER = """
namespace mlx_optim {

template <typename To, typename From>
__device__ To bits_as(From value) {
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

template <typename T>
struct alignas(4 * sizeof(T)) Vector {
  T values[4];
};

// A view may start at any element, and then takes them one by one.
template <typename T>
__device__ void load(T* values, const T* memory) {
  if (reinterpret_cast<unsigned long long>(memory) % sizeof(Vector<T>)) {
    for (int k = 0; k < 4; k++) values[k] = memory[k];
  } else {
    const Vector<T> vector = *reinterpret_cast<const Vector<T>*>(memory);
    for (int k = 0; k < 4; k++) values[k] = vector.values[k];
  }
}

template <typename T>
__device__ void store(const T* values, T* memory) {
  if (reinterpret_cast<unsigned long long>(memory) % sizeof(Vector<T>)) {
    for (int k = 0; k < 4; k++) memory[k] = values[k];
  } else {
    *reinterpret_cast<Vector<T>*>(memory) = {{values[0], values[1], values[2], values[3]}};
  }
}

__device__ inline float simd_sum(float x) {
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(0xffffffff, x, distance);
  return x;
}

}
"""

CUDA = Dialect(
    name="CUDA",
    constructor="cuda_kernel",
    most_buffers=480,  # a kernel's arguments may take 4 KB
    header=_CUDA_HEADER,
    spellings=calls("::{}f")
    | {
        "prologue": "using uint = unsigned; using ulong = unsigned long long;",
        "column": "blockIdx.x * blockDim.x + threadIdx.x",
        "row": "blockIdx.y",
        "rows": "gridDim.y",
        "float16": "__half",
        "bfloat16": "__nv_bfloat16",
        "threads": "gridDim.x * blockDim.x",
        "scalar": "{0}[0]",
        "bits_as": "mlx_optim::bits_as<{type}>({0})",
        "half_bits": "uint(mlx_optim::bits_as<unsigned short>({0}))",
        "as_bfloat16": "__ushort_as_bfloat16({0})",
        "as_float16": "__ushort_as_half({0})",
        "from_float16": "__half2float(__ushort_as_half({0}))",
        "to_float16": "uint(__half_as_ushort(__float2half_rn({0})))",
        "load": "mlx_optim::load({0}, {1});",
        "store": "mlx_optim::store({0}, {1});",
        "exchange": "__shfl_xor_sync(0xffffffff, {0}, {1})",
        "simd_sum": "mlx_optim::simd_sum({0})",
    },
)
