"""The CUDA syntax for each operation of a generated kernel."""

from mlx_optim.kernels.gpu.source import Dialect
from mlx_optim.kernels.render import calls

_HEADER = """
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
    header=_HEADER,
    spellings=calls("::{}f")
    | {
        "prologue": "using uint = unsigned; using ulong = unsigned long long;",
        "column": "blockIdx.x * blockDim.x + threadIdx.x",
        "row": "blockIdx.y",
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
