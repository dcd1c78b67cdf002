"""CUDA's spellings."""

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

__device__ inline int block_max(int x) {
  for (int distance = 16; distance; distance /= 2) {
    const int other = __shfl_xor_sync(0xffffffff, x, distance);
    x = other > x ? other : x;
  }
  return x;
}

__device__ inline float block_sum(float x) {
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(0xffffffff, x, distance);
  return x;
}

}
"""

CUDA = Dialect(
    name="CUDA",
    constructor="cuda_kernel",
    most_buffers=512,  # a kernel's arguments may take 4 KB
    header=_HEADER,
    spellings=calls("::{}f")
    | {
        "prologue": "using uint = unsigned; using ulong = unsigned long long;",
        "thread": "(ulong(blockIdx.y) * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x",
        "threads": "gridDim.x * blockDim.x",
        "scalar": "{0}[0]",
        "bits_as": "mlx_optim::bits_as<{type}>({0})",
        "half_bits": "uint(mlx_optim::bits_as<unsigned short>({0}))",
        "as_bfloat16": "__ushort_as_bfloat16({0})",
        "as_float16": "__ushort_as_half({0})",
        "from_float16": "__half2float(__ushort_as_half({0}))",
        "to_float16": "uint(__half_as_ushort(__float2half_rn({0})))",
        "block_max": "mlx_optim::block_max({0})",
        "other_half": "__shfl_xor_sync(0xffffffff, {0}, 16)",
        "block_sum": "mlx_optim::block_sum({0})",
    },
)
