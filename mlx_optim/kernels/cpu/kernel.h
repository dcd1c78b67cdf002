#pragma once

#include <numeric>

#include "mlx/backend/cpu/encoder.h"
#include "pass.h"
#include "python.h"

// If false, outputs are always newly allocated, so a step uses as much memory as on a GPU.
static std::atomic<bool> reuses_memory{true};

struct Operand {
  mx::Shape shape;
  mx::Dtype dtype;
  int replaces;  // for an output, the input whose memory it may take, or -1

  bool fits(const array& given) const { return given.dtype() == dtype && given.shape() == shape; }
};

// The passes for tensors of one size. A tensor's arrays are the operands (the numbers, the inputs
// and the outputs), and then the temporary arrays that go from one pass to the next.
struct Kernel : std::enable_shared_from_this<Kernel> {
  size_t size, numbers, inputs, outputs;
  std::vector<Operand> operands;
  std::vector<Pass> passes;
  std::vector<size_t> temporary_bytes;
  PyObject* on_fallback;

  ~Kernel() { python::release_later(on_fallback); }

  // Queues the passes for some tensors. `given` has the numbers and then each tensor's inputs,
  // and `made` each tensor's outputs, with their memory.
  void dispatch(mx::Stream stream, const Arrays& given, const Arrays& made) const {
    const size_t tensors = made.size() / outputs, stride = operands.size() + temporary_bytes.size();
    Arrays workspace;
    char* free = nullptr;
    if (const size_t bytes = std::reduce(temporary_bytes.begin(), temporary_bytes.end())) {
      const mx::Shape shape{int(tensors), int(bytes / sizeof(float))};
      allocate(workspace.emplace_back(shape, mx::float32, nullptr, Arrays{}));
      free = workspace[0].data<char>();
    }
    std::vector<Memory> memory;
    memory.reserve(tensors * stride);
    for (size_t tensor = 0; tensor < tensors; tensor++) {
      for (size_t i = 0; i < numbers; i++) memory.push_back(tensor ? memory[i] : Memory(given[i]));
      for (size_t i = 0; i < inputs; i++) memory.emplace_back(given[numbers + tensor * inputs + i]);
      for (size_t i = 0; i < outputs; i++) memory.emplace_back(made[tensor * outputs + i]);
      for (size_t bytes : temporary_bytes) memory.emplace_back(free, bytes), free += bytes;
    }
    mx::cpu::get_command_encoder(stream).dispatch(
        [kernel = shared_from_this(), tensors, stride, workspace, memory = std::move(memory)] {
          for (const Pass& pass : kernel->passes) pass.run(memory.data(), stride, tensors);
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
};
