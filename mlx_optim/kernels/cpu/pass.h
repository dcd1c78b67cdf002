// Runs one generated loop over tensors, in pieces that the threads share out.

#pragma once

#include "lanes.h"
#include "axes.h"
#include "memory.h"
#include "pool.h"

// The totals of one piece, for the places of the result from `first` on.
struct Partial {
  size_t first;
  std::vector<double> totals;
};

struct Pass {
  struct Argument {
    long array;        // its position among the tensor's arrays
    long block_bytes;  // 0 if the loop is given the whole array
    long reduction;    // 1, 2 or 3 for the output of Sum, Max or Min
  };

  void (*body)(char* const* arrays, const Axes* axes, const float* parameters, long first,
               long size, long blocks);
  size_t size, inputs;
  std::vector<Argument> arguments;
  std::vector<Axes> axes;
  std::vector<float> parameters;

  // Each tensor has `stride` arrays.
  void run(const Memory* arrays, size_t stride, size_t tensors) const {
    const size_t piece = piece_size(), pieces = divide_up(size, piece);
    const size_t reductions = std::ranges::count_if(arguments, &Argument::reduction);
    std::vector<Partial> partials(tensors * pieces * reductions);
    auto work = [&](size_t item) {
      const size_t first = item % pieces * piece;
      run_piece(arrays + item / pieces * stride, partials.data() + item * reductions, first,
                std::min(first + piece, size));
    };
    // While small tensors run, the caller's thread has the next nodes to prepare.
    if (size > CHUNK)
      pool.run(tensors * pieces, work);
    else
      for (size_t tensor = 0; tensor < tensors; tensor++) work(tensor);

    for (size_t tensor = 0; reductions && tensor < tensors; tensor++) {
      Partial* first = &partials[tensor * pieces * reductions];
      for (const Argument& argument : arguments) {
        float* result = reinterpret_cast<float*>(arrays[tensor * stride + argument.array].data);
        if (argument.reduction == 1) join<Sum>(first++, reductions, pieces, result);
        if (argument.reduction == 2) join<Max>(first++, reductions, pieces, result);
        if (argument.reduction == 3) join<Min>(first++, reductions, pieces, result);
      }
    }
  }

 private:
  // Each piece has a total for every column, so those pieces are long. Threads play no part here.
  size_t piece_size() const {
    size_t piece = CHUNK;
    for (size_t i = 0; i < arguments.size(); i++) {
      if (arguments[i].reduction && axes[i].inner > 1)
        piece = std::max({piece, size_t(64 * axes[i].inner), size / 32});
    }
    return divide_up(piece, CHUNK) * CHUNK;
  }

  // Adds the pieces' totals in order. A piece's places begin and end no earlier than the last's.
  template <typename Fold>
  [[gnu::optimize("O3")]] static void join(Partial* piece, size_t stride, size_t pieces,
                                           float* result) {
    for (; pieces--; piece += stride) {
      const auto& [first, totals] = *piece;
      const size_t done = pieces ? piece[stride].first - first : totals.size();
      std::copy_n(totals.data(), done, result + first);
      if (!pieces) return;
      double* next = piece[stride].totals.data();
      for (size_t i = done; i < totals.size(); i++)
        next[i - done] = Fold::of(totals[i], next[i - done]);
    }
  }

  void run_piece(const Memory* arrays, Partial* partials, size_t first, size_t end) const {
    Partial* partial = partials;
    for (size_t i = inputs; i < arguments.size(); i++) {
      if (!arguments[i].reduction) continue;
      constexpr double starts[] = {0, Sum::start, Max::start, Min::start};
      const size_t inner = axes[i].inner, span = axes[i].length * inner;
      partial->first = first / span * inner;
      partial->totals.assign(divide_up(end, span) * inner - partial->first,
                             starts[arguments[i].reduction]);
      partial++;
    }
    for (; first < end; first += CHUNK) {
      const size_t count = std::min(CHUNK, end - first);
      if (count >= BLOCK) run_blocks(arrays, partials, first / BLOCK, count / BLOCK);
      if (count % BLOCK) run_blocks(arrays, partials, (first + count) / BLOCK, 1);
    }
  }

  // Views, and a last block that is short, go through scratch memory.
  void run_blocks(const Memory* arrays, Partial* partial, size_t first, size_t blocks) const {
    thread_local std::vector<char*> pointers;
    pointers.resize(arguments.size());
    const size_t room = blocks * BLOCK * sizeof(float);
    auto memory = [&](size_t i) -> const Memory& { return arrays[arguments[i].array]; };
    auto start = [&](size_t i) { return first * arguments[i].block_bytes; };
    auto length = [&](size_t i) {
      return arguments[i].block_bytes ? blocks * arguments[i].block_bytes : memory(i).bytes;
    };
    for (size_t i = 0; i < arguments.size(); i++) {
      if (arguments[i].reduction) {  // the loop counts places from the start of the whole result
        pointers[i] = (char*)(uintptr_t(partial->totals.data()) - partial->first * sizeof(double));
        partial++;
      } else if (memory(i).holds(start(i), length(i))) {
        pointers[i] = memory(i).data + start(i);
      } else {
        pointers[i] = scratch(arguments.size() * room) + i * room;
        if (i < inputs) memory(i).read(start(i), length(i), pointers[i]);
      }
    }
    body(pointers.data(), axes.data(), parameters.data(), first * BLOCK, size, blocks);
    for (size_t i = inputs; i < arguments.size(); i++) {
      if (!memory(i).holds(start(i), length(i))) memory(i).write(start(i), length(i), pointers[i]);
    }
  }
};
