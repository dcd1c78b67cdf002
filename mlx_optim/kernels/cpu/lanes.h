// A block of 32 elements as a few vectors. It needs no header, so that a kernel builds quickly.
// GCC's own vector operations work on any processor; x86 gets better ones where they are poor.

#ifndef MLX_OPTIM_LANES
#define MLX_OPTIM_LANES

#if defined(__clang__) && defined(__AVX2__)  // it lacks GCC's names for those
constexpr int WIDTH = 8;
#elif defined(__AVX512BW__)
#define HAS_AVX512
constexpr int WIDTH = 16, ALL_LANES = 0xffff, USUAL_ROUNDING = 4;
#elif defined(__AVX2__) && defined(__F16C__)
#define HAS_AVX2
constexpr int WIDTH = 8;
#else
constexpr int WIDTH = 4;
#endif
constexpr int BLOCK = 32, PARTS = BLOCK / WIDTH, AHEAD = 192;

using uint = unsigned;
using ushort = unsigned short;
using uchar = unsigned char;
using schar = signed char;
template <typename T, int Length = WIDTH>
using Vector [[gnu::vector_size(Length * sizeof(T))]] = T;
using floats = Vector<float>;
using ints = Vector<int>;
using uints = Vector<uint>;
using bools = ints;  // all ones where true

struct Axes {
  long length, inner;
};

#define INLINE [[gnu::always_inline]] static inline
#define EACH_PART _Pragma("GCC unroll 8") for (int k = 0; k < PARTS; k++)
#define EACH_LANE(value)                                 \
  ({                                                     \
    floats result;                                       \
    for (int n = 0; n < WIDTH; n++) result[n] = (value); \
    result;                                              \
  })

template <typename To, typename From>
INLINE To read(const From* memory) {
  To value;
  __builtin_memcpy(&value, memory, sizeof value);
  return value;
}

template <typename To, typename From>
INLINE void write(To* memory, From value) {
  __builtin_memcpy(memory, &value, sizeof value);
}

INLINE uints repeated(uint value) { return uints{} + value; }
INLINE ints repeated(int value) { return ints{} + value; }
INLINE floats repeated(float value) { return floats(repeated(read<uint>(&value))); }

INLINE uints positions(uint first) {
  constexpr uint counting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<uints>(counting) + first;
}

// One part of a block, in 32 bits for each lane.
template <typename Lanes, typename Stored>
INLINE Lanes load(const Stored* memory) {
  [[maybe_unused]] constexpr bool is_signed = Stored(-1) < 0;
#if defined(HAS_AVX512)
  if constexpr (sizeof(Stored) == 2) {
    const auto narrow = read<Vector<short>>(memory);
    return Lanes(is_signed ? __builtin_ia32_pmovsxwd512_mask(narrow, ints{}, ALL_LANES)
                           : __builtin_ia32_pmovzxwd512_mask(narrow, ints{}, ALL_LANES));
  } else if constexpr (sizeof(Stored) == 1) {
    const auto narrow = read<Vector<char>>(memory);
    return Lanes(is_signed ? __builtin_ia32_pmovsxbd512_mask(narrow, ints{}, ALL_LANES)
                           : __builtin_ia32_pmovzxbd512_mask(narrow, ints{}, ALL_LANES));
  }
#elif defined(HAS_AVX2)
  if constexpr (sizeof(Stored) == 2) {
    const auto narrow = read<Vector<short>>(memory);
    return Lanes(is_signed ? __builtin_ia32_pmovsxwd256(narrow)
                           : __builtin_ia32_pmovzxwd256(narrow));
  } else if constexpr (sizeof(Stored) == 1) {
    const auto narrow = Vector<char, 16>(Vector<long, 2>{read<long>(memory)});
    return Lanes(is_signed ? __builtin_ia32_pmovsxbd256(narrow)
                           : __builtin_ia32_pmovzxbd256(narrow));
  }
#endif
  return __builtin_convertvector(read<Vector<Stored>>(memory), Lanes);
}

INLINE uints load_bfloat16(const ushort* memory) {
#ifdef HAS_AVX2
  // Both halves of a vector get all eight values, and one shuffle spreads and shifts them.
  const auto twice = __builtin_ia32_vbroadcastf128_ps256((const Vector<float, 4>*)memory);
  const uints order = 0x01008080 + 0x02020000 * positions(0);
  return uints(__builtin_ia32_pshufb256(Vector<char, 32>(twice), Vector<char, 32>(order)));
#else
  return load<uints>(memory) << 16;
#endif
}

// The processor's own prefetcher stops at the end of each page.
template <typename Stored>
INLINE void prefetch(const Stored* block) {
  for (int byte = 0; byte < BLOCK * int(sizeof(Stored)); byte += 64) {
    __builtin_prefetch((const char*)block + AHEAD * sizeof(Stored) + byte);
  }
}

// A whole block, whose values must be in the stored type's range.
template <typename Stored, typename Lanes>
INLINE void store(Stored* memory, const Lanes (&block)[PARTS]) {
#ifdef HAS_AVX2
  if constexpr (sizeof(Stored) < 4) {
    // Packing works within each half of a vector, so a shuffle puts the lanes back in order.
    constexpr bool is_signed = Stored(-1) < 0;
    Vector<short, 16> pairs[2];
    _Pragma("GCC unroll 2") for (int k = 0; k < 2; k++) {
      const ints a = ints(block[2 * k]), b = ints(block[2 * k + 1]);
      pairs[k] = is_signed ? __builtin_ia32_packssdw256(a, b) : __builtin_ia32_packusdw256(a, b);
      if (sizeof(Stored) == 2) {
        write(memory + 16 * k,
              __builtin_shuffle(Vector<long, 4>(pairs[k]), Vector<long, 4>{0, 2, 1, 3}));
      }
    }
    if (sizeof(Stored) == 1) {
      const auto [a, b] = pairs;
      const ints all =
          ints(is_signed ? __builtin_ia32_packsswb256(a, b) : __builtin_ia32_packuswb256(a, b));
      write(memory, __builtin_shuffle(all, ints{0, 4, 1, 5, 2, 6, 3, 7}));
    }
    return;
  }
#endif
  EACH_PART write(memory + k * WIDTH, __builtin_convertvector(block[k], Vector<Stored>));
}

template <typename Lanes, typename Stored>
INLINE Lanes load_nibbles(const Stored* block, int part) {
  const Lanes bytes = load<Lanes>(block + part * WIDTH % (BLOCK / 2));
  return part < PARTS / 2 ? Lanes(uints(bytes) << 28) >> 28 : bytes >> 4;
}

// A block's first `count` values, and zeros for the rest.
template <typename Stored, typename Lanes>
INLINE void store_nibbles(Stored* memory, const Lanes (&block)[PARTS], long count) {
  uints nibbles[PARTS], bytes[PARTS];
  EACH_PART nibbles[k] = uints(block[k]) & 15;
  if (count < BLOCK) EACH_PART nibbles[k] &= uints(ints(positions(k * WIDTH)) < int(count));
  EACH_PART bytes[k] = nibbles[k % (PARTS / 2)] | nibbles[k % (PARTS / 2) + PARTS / 2] << 4;
  uchar twice[BLOCK];
  store(twice, bytes);
  __builtin_memcpy(memory, twice, BLOCK / 2);
}

// The largest of a block's first `count` values, or 0, in every lane.
INLINE ints block_max(const ints (&block)[PARTS], long count) {
  ints most = {};
  if (count >= BLOCK) {
    EACH_PART most = most > block[k] ? most : block[k];
  } else {
    EACH_PART most = (most > block[k]) | (ints(positions(k * WIDTH)) >= int(count)) ? most : block[k];
  }
  _Pragma("GCC unroll 4") for (int distance = WIDTH / 2; distance; distance /= 2) {
#ifdef __clang__
    ints other;
    _Pragma("unroll") for (int n = 0; n < WIDTH; n++) other[n] = most[n ^ distance];
#else
    const ints other = __builtin_shuffle(most, positions(0) ^ distance);
#endif
    most = most > other ? most : other;
  }
  return most;
}

#if defined(HAS_AVX512)

INLINE floats square_root(floats x) {
  return __builtin_ia32_sqrtps512_mask(x, x, ALL_LANES, USUAL_ROUNDING);
}

INLINE floats nearest_integer(floats x) {
  return __builtin_ia32_rndscaleps_mask(x, 8, x, ALL_LANES, USUAL_ROUNDING);
}

INLINE uints to_float16(floats x) {
  const auto halves = __builtin_ia32_vcvtps2ph512_mask(x, 0, Vector<short>{}, ALL_LANES);
  return uints(__builtin_ia32_pmovzxwd512_mask(halves, ints{}, ALL_LANES));
}

INLINE floats from_float16(uints half) {
  const auto narrow = __builtin_convertvector(half, Vector<short>);
  return __builtin_ia32_vcvtph2ps512_mask(narrow, floats{}, ALL_LANES, USUAL_ROUNDING);
}

#elif defined(HAS_AVX2)

INLINE floats square_root(floats x) { return __builtin_ia32_sqrtps256(x); }
INLINE floats nearest_integer(floats x) { return __builtin_ia32_roundps256(x, 8); }
INLINE uints to_float16(floats x) {
  return uints(__builtin_ia32_pmovzxwd256(__builtin_ia32_vcvtps2ph256(x, 0)));
}

INLINE floats from_float16(uints half) {
  const auto packed = Vector<long, 4>(__builtin_ia32_packusdw256(ints(half), ints(half)));
  const auto in_order = __builtin_shuffle(packed, Vector<long, 4>{0, 2, 0, 2});
  return __builtin_ia32_vcvtph2ps256(read<Vector<short>>(&in_order));
}

#else

INLINE floats square_root(floats x) { return EACH_LANE(__builtin_sqrtf(x[n])); }
INLINE floats nearest_integer(floats x) { return EACH_LANE(__builtin_rintf(x[n])); }

INLINE uints to_float16(floats x) {
  const uints size = uints(x) & 0x7fffffff;
  const uints normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // Beside 0.5, float32's last place is float16's smallest, so the addition does the rounding.
  const uints subnormal = uints(floats(size) + 0.5f) - uints(repeated(0.5f));
  const uints finite = size < 113 << 23 ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
  return (size > 0x7f800000 ? 0x7e00 : finite) | (uints(x) >> 16 & 0x8000);
}

INLINE floats from_float16(uints half) {
  const uints size = half & 0x7fff;
  // Moving the exponent by 112 changes its bias, and by 224 keeps it all ones.
  const uints normal = (size << 13) + (size < 0x7c00 ? repeated(112u << 23) : 224u << 23);
  const uints subnormal = uints(__builtin_convertvector(ints(size), floats) * 0x1p-24f);
  return floats((size < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
}

#endif
#endif
