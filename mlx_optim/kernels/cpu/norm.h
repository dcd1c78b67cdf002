#pragma once

#include <cmath>

#include "mlx/backend/cpu/encoder.h"
#include "pass.h"
#include "transformable.h"

// The square of any float32 fits a double, so one pass can neither overflow nor underflow.
class Norm : public Transformable {
 public:
  using Transformable::Transformable;
  using Squares = double (*)(const char*, size_t);

  const char* name() const override { return "GlobalNorm"; }

  static Squares sum_for(mx::Dtype dtype) {
    if (dtype == mx::float32) return sum_of_squares<float, false>;
    if (dtype == mx::bfloat16) return sum_of_squares<ushort, false>;
    if (dtype == mx::float16) return sum_of_squares<ushort, true>;
    return nullptr;
  }

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    struct Piece {
      Memory memory;
      Squares sum;
      size_t item, first, count;
    };
    std::vector<Piece> pieces;
    for (const array& x : inputs) {
      const Memory memory(x, true);
      for (size_t first = 0; first < x.size(); first += CHUNK) {
        pieces.push_back(
            {memory, sum_for(x.dtype()), x.itemsize(), first, std::min(CHUNK, x.size() - first)});
      }
    }
    outputs[0].set_data(mx::allocator::malloc(sizeof(float)));
    mx::cpu::get_command_encoder(stream()).dispatch(
        [pieces = std::move(pieces), result = outputs[0].data<float>()] {
          std::vector<double> sums(pieces.size());
          pool.run(pieces.size(), [&](size_t i) {
            const auto& [memory, sum, item, first, count] = pieces[i];
            const size_t start = first * item, length = divide_up(count, BLOCK) * BLOCK * item;
            char* data = memory.data + start;
            if (!memory.holds(start, length)) memory.read(start, length, data = scratch(length));
            sums[i] = sum(data, length / item);
          });
          double total = 0;
          for (double sum : sums) total += sum;
          *result = std::sqrt(total);
        });
  }

 private:
  template <typename Stored, bool IsFloat16>
  [[gnu::optimize("O2")]] static double sum_of_squares(const char* data, size_t count) {
    const Stored* values = reinterpret_cast<const Stored*>(data);
    Doubles sums[PARTS] = {};
    for (size_t at = 0; at < count; at += BLOCK) {
      prefetch(values + at);
      EACH_PART {
        floats x;
        if constexpr (sizeof(Stored) == 4)
          x = load<floats>(values + at + k * WIDTH);
        else if constexpr (IsFloat16)
          x = from_float16(load<uints>(values + at + k * WIDTH));
        else
          x = floats(load_bfloat16(values + at + k * WIDTH));
        const Doubles low = widened<0>(x), high = widened<1>(x);
        sums[k] += low * low + high * high;
      }
    }
    double total = 0;
    EACH_PART for (int n = 0; n < WIDTH / 2; n++) total += sums[k][n];
    return total;
  }
};
