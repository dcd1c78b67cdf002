// Broadcasts and reductions in a kernel's loop over blocks. A block may span several rows.

#ifndef MLX_OPTIM_AXES
#define MLX_OPTIM_AXES

// Totals are doubles, so that a sum's error does not grow with the tensor.
using Doubles = Vector<double, WIDTH / 2>;

template <int Half>
INLINE Doubles widened(floats x) {
#if defined(HAS_AVX2)
  return __builtin_ia32_cvtps2pd256(__builtin_ia32_vextractf128_ps256(x, Half));
#else
  const auto half = read<Vector<float, WIDTH / 2>>(reinterpret_cast<float*>(&x) + Half * WIDTH / 2);
#if defined(HAS_AVX512)
  return __builtin_ia32_cvtps2pd512_mask(half, Doubles{}, -1, USUAL_ROUNDING);
#else
  return __builtin_convertvector(half, Doubles);
#endif
#endif
}

// As in MLX, a maximum or a minimum keeps a NaN.
struct Sum {
  static constexpr double start = 0;
  INLINE auto of(auto a, auto b) { return a + b; }
};

struct Max {
  static constexpr double start = -__builtin_inf();
  INLINE auto of(auto a, auto b) { return (a > b) | (a != a) ? a : b; }
};

struct Min {
  static constexpr double start = __builtin_inf();
  INLINE auto of(auto a, auto b) { return (a < b) | (a != a) ? a : b; }
};

// Follows an element of an array (outer, length, inner) to its `place` in the array (outer, inner).
// The next `left` elements have that same place if `inner` is 1, and else the places after it.
template <bool ByRow>
struct Cursor {
  long length, inner, place, left, repeats;

  [[gnu::always_inline]] Cursor(Axes axes, long first) : length(axes.length), inner(axes.inner) {
    place = first / (length * inner) * inner + first % inner;
    repeats = length - first / inner % length;
    left = ByRow ? repeats : inner - first % inner;
  }

  [[gnu::always_inline]] void advance(long count) {
    left -= count, place += ByRow ? 0 : count;
    if (left) return;
    left = ByRow ? length : inner;
    if (ByRow)
      place++;
    else if (--repeats)
      place -= inner;
    else
      repeats = length;
  }

  // Visits the stretches of a block, of which `remaining` elements or more are in the array.
  [[gnu::always_inline]] void each_stretch(long remaining, auto visit) {
    const long end = remaining < BLOCK ? remaining : BLOCK;
    for (long at = 0, count; at < end; at += count, advance(count)) {
      visit(at, count = left < end - at ? left : end - at);
    }
  }

  // One block of a broadcast. `values` must have a spare vector at its end.
  template <typename Lanes, typename T>
  [[gnu::always_inline]] void fill(Lanes (&block)[PARTS], const T* values, long remaining) {
    auto part = [&](long at) {
      return ByRow ? repeated(values[place]) : read<Lanes>(values + place + at);
    };
    if (left >= BLOCK) {
      EACH_PART block[k] = part(k * WIDTH);
      return advance(BLOCK);
    }
    T lanes[BLOCK + WIDTH];
    each_stretch(remaining, [&](long start, long count) {
      for (long at = 0; at < count; at += WIDTH) write(lanes + start + at, part(at));
    });
    EACH_PART block[k] = read<Lanes>(lanes + k * WIDTH);
  }
};

template <bool ByRow, typename Fold>
struct Reduction {
  Cursor<ByRow> cursor;
  double* totals;
  Doubles row = Doubles{} + Fold::start;  // what is not yet in the current row's total

  [[gnu::always_inline]] void add(const floats (&block)[PARTS], long remaining) {
    if (cursor.left < BLOCK) return add_stretches(block, remaining);
    if constexpr (ByRow) {
      floats all = block[0];
      EACH_PART if (k) all = Fold::of(all, block[k]);
      row = Fold::of(row, Fold::of(widened<0>(all), widened<1>(all)));
      if (cursor.left == BLOCK) flush();
    } else {
      EACH_PART {
        double *low = totals + cursor.place + k * WIDTH, *high = low + WIDTH / 2;
        write(low, Fold::of(read<Doubles>(low), widened<0>(block[k])));
        write(high, Fold::of(read<Doubles>(high), widened<1>(block[k])));
      }
    }
    cursor.advance(BLOCK);
  }

  [[gnu::always_inline]] void finish() {
    if (ByRow && cursor.left < cursor.length) flush();
  }

 private:
  [[gnu::always_inline]] void flush() {
    double& total = totals[cursor.place];
    for (int n = 0; n < WIDTH / 2; n++) total = Fold::of(total, row[n]);
    row = Doubles{} + Fold::start;
  }

  [[gnu::always_inline]] void add_stretches(const floats (&block)[PARTS], long remaining) {
    finish();
    float lanes[BLOCK];
    EACH_PART write(lanes + k * WIDTH, block[k]);
    cursor.each_stretch(remaining, [&](long start, long count) {
      double* place = totals + cursor.place;
      for (long at = 0; at < count; at++) {
        double& total = place[ByRow ? 0 : at];
        total = Fold::of(total, double(lanes[start + at]));
      }
    });
  }
};

#endif
