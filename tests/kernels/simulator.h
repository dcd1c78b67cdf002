// As much of Metal and CUDA as our kernels may use, for clang on the CPU. Whatever is missing here,
// such as Metal's fast `log`, is a compile error.

typedef unsigned char uint8_t;
typedef signed char int8_t;
typedef unsigned short uint16_t;
typedef short int16_t;
typedef unsigned uint32_t;
typedef int int32_t;
typedef unsigned long uint64_t;

struct uint3 {
  unsigned x, y, z;
};

// Hands in this lane's value, and returns those of the simdgroup's 32 lanes.
extern "C" const uint32_t* exchange(uint32_t value);
extern "C" unsigned lane();
extern "C" uint16_t half_from_float(float);
extern "C" float float_from_half(uint16_t);

template <typename To, typename From>
To same_bits(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
  return __builtin_bit_cast(To, value);
}

#define ONE_ARGUMENT(define) \
  define(fabs) define(rint) define(floor) define(ceil) define(sqrt) define(exp) define(log) \
  define(log2) define(log10) define(sin) define(cos) define(tan) define(sinh) define(cosh) \
  define(tanh) define(asin) define(acos) define(atan) define(asinh) define(acosh) define(atanh)

#ifdef METAL

#define device __attribute__((address_space(1)))
#define constant __attribute__((address_space(2)))
#define as_type same_bits

typedef uint16_t ushort;
typedef uint32_t uint;
typedef uint64_t ulong;
// They have no arithmetic, so a kernel cannot compute in half precision by accident.
enum class bfloat16_t : uint16_t {};
enum class float16_t : uint16_t {};

struct half {
  uint16_t bits;
  explicit half(float value) : bits(half_from_float(value)) {}
  explicit operator float() const { return float_from_half(bits); }
};

namespace metal {
namespace precise {
#define PRECISE(name) inline float name(float x) { return __builtin_##name##f(x); }
ONE_ARGUMENT(PRECISE)
inline float pow(float x, float y) { return __builtin_powf(x, y); }
inline float atan2(float x, float y) { return __builtin_atan2f(x, y); }
}  // namespace precise
}  // namespace metal

inline int simd_max(int x) {
  const uint32_t* all = exchange(x);
  for (int i = 0; i < 32; i++) x = int(all[i]) > x ? int(all[i]) : x;
  return x;
}

inline int simd_shuffle_xor(int x, ushort mask) { return exchange(x)[lane() ^ mask]; }

inline float simd_sum(float x) {
  const uint32_t* all = exchange(same_bits<uint32_t>(x));
  float sum = 0;
  for (int i = 0; i < 32; i++) sum += same_bits<float>(all[i]);
  return sum;
}

#pragma GCC poison double std thread threadgroup

#else

#define __global__
#define __device__
#define memcpy __builtin_memcpy

extern "C" uint3 threadIdx, blockIdx, blockDim, gridDim;
enum class __half : uint16_t {};
enum class __nv_bfloat16 : uint16_t {};

#define DECLARE(name) extern "C" float name##f(float);
ONE_ARGUMENT(DECLARE) DECLARE(expm1) DECLARE(log1p) DECLARE(erf)
extern "C" float powf(float, float), atan2f(float, float);

inline __half __ushort_as_half(uint16_t bits) { return __half(bits); }
inline __nv_bfloat16 __ushort_as_bfloat16(uint16_t bits) { return __nv_bfloat16(bits); }
inline uint16_t __half_as_ushort(__half x) { return uint16_t(x); }
inline __half __float2half_rn(float x) { return __half(half_from_float(x)); }
inline float __half2float(__half x) { return float_from_half(uint16_t(x)); }

template <typename T>
T __shfl_xor_sync(unsigned, T x, int distance) {
  return same_bits<T>(exchange(same_bits<uint32_t>(x))[lane() ^ distance]);
}

#endif
