// Conversions without branches or headers, so that loops over them vectorise and build quickly.

using uint = unsigned;

template <typename To, typename From>
static inline To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

static inline float from_float16(uint half) {
  const uint size = half & 0x7fff;
  // Moving the exponent by 112 changes its bias, and by 224 keeps it all ones.
  const uint normal = (size << 13) + (size < 0x7c00 ? 112u << 23 : 224u << 23);
  const uint subnormal = bits_as<uint>(float(int(size)) * 0x1p-24f);
  return bits_as<float>((size < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
}

static inline uint to_float16(float value) {
  const uint bits = bits_as<uint>(value);
  const int size = bits & 0x7fffffff;
  const int normal = int(uint(size) - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // Beside 0.5, float32's last place is float16's smallest, so the addition does the rounding.
  const int subnormal = bits_as<int>(bits_as<float>(size) + 0.5f) - bits_as<int>(0.5f);
  const int finite = size < 113 << 23 ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
  return (size > 0x7f800000 ? 0x7e00 : finite) | (bits >> 16 & 0x8000);
}
