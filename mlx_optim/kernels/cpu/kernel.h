#pragma once

#include "lanes.h"
#include "memory.h"
#include "mlx/backend/cpu/encoder.h"
#include "pool.h"
#include "python.h"

// If false, outputs are always newly allocated, so a step uses as much memory as on a GPU.
static std::atomic<bool> reuses_memory{true};

struct Operand {
  mx::Shape shape;
  mx::Dtype dtype;
  size_t block_bytes;  // 0 for a value that the whole tensor shares
  int replaces;        // for an output, the input whose memory it may take, or -1

  bool fits(const array& given) const { return given.dtype() == dtype && given.shape() == shape; }
};

// A kernel for tensors of one size. Its operands are the numbers, the inputs and the outputs.
struct Kernel : std::enable_shared_from_this<Kernel> {
  void (*body)(char* const* arrays, long first, long size, long blocks);
  size_t size, numbers, inputs, outputs;
  std::vector<Operand> operands;
  PyObject* on_fallback;

  ~Kernel() { python::release_later(on_fallback); }

  // Queues the kernel for some tensors. `given` has the numbers and then each tensor's inputs,
  // and `made` each tensor's outputs, with their memory.
  void dispatch(mx::Stream stream, const Arrays& given, const Arrays& made) const {
    const size_t tensors = made.size() / outputs;
    std::vector<Memory> memory;
    memory.reserve(tensors * operands.size());
    for (size_t tensor = 0; tensor < tensors; tensor++) {
      for (size_t i = 0; i < numbers; i++) memory.push_back(tensor ? memory[i] : Memory(given[i]));
      for (size_t i = 0; i < inputs; i++) memory.emplace_back(given[numbers + tensor * inputs + i]);
      for (size_t i = 0; i < outputs; i++) memory.emplace_back(made[tensor * outputs + i]);
    }
    mx::cpu::get_command_encoder(stream).dispatch([this, kept = shared_from_this(), tensors,
                                                   memory = std::move(memory)] {
      const size_t chunks = divide_up(size, CHUNK);
      auto work = [&](size_t item) {
        run_chunk(&memory[item / chunks * operands.size()], item % chunks);
      };
      // While small tensors run, the caller's thread has the next nodes to prepare.
      if (size > CHUNK) return pool.run(tensors * chunks, work);
      for (size_t tensor = 0; tensor < tensors; tensor++) work(tensor);
    });
  }

  const Operand& output(size_t position) const {
    return operands[numbers + inputs + position % outputs];
  }

  // The input whose memory an output may take, if nobody else holds it.
  const array* spare_for(size_t position, const Arrays& given) const {
    if (output(position).replaces < 0 || !reuses_memory) return nullptr;
    const array& old = given[numbers + position / outputs * inputs + output(position).replaces];
    const bool is_reusable = old.is_donatable() && old.buffer_size() <= old.nbytes() + 16384;
    return is_reusable && Memory::is_dense(old) ? &old : nullptr;
  }

 private:
  void run_chunk(const Memory* memory, size_t chunk) const {
    const size_t first = chunk * CHUNK, count = std::min(CHUNK, size - first);
    if (count >= BLOCK) run_blocks(memory, first / BLOCK, count / BLOCK);
    if (count % BLOCK) run_blocks(memory, (first + count) / BLOCK, 1);
  }

  // Views, and a last block that is short, go through scratch memory.
  void run_blocks(const Memory* memory, size_t first, size_t blocks) const {
    thread_local std::vector<char*> pointers;
    pointers.resize(operands.size());
    const size_t room = blocks * BLOCK * sizeof(float), first_output = numbers + inputs;
    auto start = [&](size_t i) { return first * operands[i].block_bytes; };
    auto length = [&](size_t i) {
      return operands[i].block_bytes ? blocks * operands[i].block_bytes : memory[i].bytes;
    };
    for (size_t i = 0; i < operands.size(); i++) {
      if (memory[i].holds(start(i), length(i))) {
        pointers[i] = memory[i].data + start(i);
      } else {
        pointers[i] = scratch(operands.size() * room) + i * room;
        if (i < first_output) memory[i].read(start(i), length(i), pointers[i]);
      }
    }
    body(pointers.data(), first * BLOCK, size, blocks);
    for (size_t i = first_output; i < operands.size(); i++) {
      if (!memory[i].holds(start(i), length(i))) memory[i].write(start(i), length(i), pointers[i]);
    }
  }
};
