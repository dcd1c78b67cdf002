// An evaluated array's memory, as a task on the stream's thread sees it.

#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "mlx/array.h"

namespace mx = mlx::core;
using mx::array;
using Arrays = std::vector<array>;

// The elements in one unit of work. It is fixed, so that no result depends on the thread count.
constexpr size_t CHUNK = 1 << 15;

static size_t divide_up(size_t size, size_t part) { return (size + part - 1) / part; }

static void allocate(array& output) {
  output.set_data(mx::allocator::malloc(output.nbytes()));
  if (!output.buffer().ptr()) throw std::bad_alloc();
}

class Memory {
 public:
  char* data;
  size_t bytes;

  // With `any_order`, a transposed array counts as dense too.
  explicit Memory(const mx::array& array, bool any_order = false)
      : data(const_cast<char*>(array.data<char>())),
        bytes(array.nbytes()),
        item_(array.itemsize()) {
    if (!is_dense(array, any_order)) {
      strided_ = std::make_shared<Strided>(Strided{array.shape(), array.strides()});
      if (array.ndim() == 0) *strided_ = {{1}, {0}};
    }
  }

  Memory(char* data, size_t bytes) : data(data), bytes(bytes), item_(1) {}

  static bool is_dense(const mx::array& array, bool any_order = false) {
    const auto flags = array.flags();
    const bool aligned = uintptr_t(array.data<char>()) % array.itemsize() == 0;
    return aligned && (flags.row_contiguous || (any_order && flags.col_contiguous));
  }

  // Whether these bytes can be used in place, without a copy.
  bool holds(size_t start, size_t length) const { return !strided_ && start + length <= bytes; }

  // Copies bytes in row-major order, and zeros for those past the end.
  void read(size_t start, size_t length, char* into) const {
    const size_t real = std::min(length, bytes - start);
    if (!strided_)
      std::memcpy(into, data + start, real);
    else if (item_ == 4)
      gather<4>(start / 4, real / 4, into);
    else if (item_ == 2)
      gather<2>(start / 2, real / 2, into);
    else
      gather<1>(start, real, into);
    std::memset(into + real, 0, length - real);
  }

  void write(size_t start, size_t length, const char* from) const {
    std::memcpy(data + start, from, std::min(length, bytes - start));
  }

 private:
  struct Strided {
    mx::Shape shape;
    mx::Strides strides;
  };

  template <int Item>
  void gather(size_t first, size_t count, char* into) const {
    const auto& [shape, strides] = *strided_;
    const size_t columns = shape.back();
    const int64_t step = strides.back() * Item;
    while (count) {
      int64_t offset = 0;
      size_t rest = first;
      for (int axis = shape.size() - 1; axis >= 0; rest /= shape[axis--]) {
        offset += int64_t(rest % shape[axis]) * strides[axis];
      }
      const int64_t run = std::min(count, columns - first % columns);
      const char* from = data + offset * Item;
      for (int64_t i = 0; i < run; i++) std::memcpy(into + i * Item, from + i * step, Item);
      first += run, count -= run, into += run * Item;
    }
  }

  size_t item_;
  std::shared_ptr<Strided> strided_;
};

// The calling thread's own spare memory, which lasts until its next call.
static char* scratch(size_t bytes) {
  thread_local std::vector<char> memory;
  if (memory.size() < bytes) memory.resize(bytes);
  return memory.data();
}
