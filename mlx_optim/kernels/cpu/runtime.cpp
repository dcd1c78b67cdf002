// Two lazy MLX primitives: one that runs a generated kernel, in place if it can, and the norm.

#include <cmath>
#include <utility>

#include "bits.h"
#include "memory.h"
#include "mlx/backend/cpu/encoder.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"
#include "mlx/transforms.h"
#include "pool.h"
#include "python.h"

namespace {

using mx::array;
using Arrays = std::vector<array>;

constexpr size_t BLOCK = 32;
// One thread's share at a time. It is fixed, so that no result depends on the number of threads.
constexpr size_t CHUNK = 1 << 15;
// A node costs microseconds, so small tensors share one, but its cost is quadratic in its outputs.
constexpr size_t OUTPUTS_PER_NODE = 12;

size_t divide_up(size_t size, size_t part) { return (size + part - 1) / part; }

// Inside mx.compile nothing tells us of an mx.grad or mx.vmap around the update. If there is one,
// it is given the graph path.
class Transformable : public mx::Primitive {
 public:
  Transformable(mx::Stream stream, PyObject* on_graph)
      : Primitive(stream), on_graph_([on_graph](const Arrays& x) { return python::call(on_graph, x); }) {}

  void eval_gpu(const Arrays&, Arrays&) override { throw std::runtime_error("[mlx_optim] CPU only."); }

  Arrays vjp(const Arrays& primals, const Arrays& cotangents, const std::vector<int>& chosen, const Arrays&) override {
    return mx::vjp(of_chosen(primals, chosen), pick(primals, chosen), cotangents).second;
  }

  Arrays jvp(const Arrays& primals, const Arrays& tangents, const std::vector<int>& chosen) override {
    return mx::jvp(of_chosen(primals, chosen), pick(primals, chosen), tangents).second;
  }

  std::pair<Arrays, std::vector<int>> vmap(const Arrays& inputs, const std::vector<int>& axes) override {
    Arrays outputs = mx::vmap(on_graph_, axes)(inputs);
    return {outputs, std::vector<int>(outputs.size(), 0)};
  }

 private:
  using Function = std::function<Arrays(const Arrays&)>;

  static Arrays pick(const Arrays& arrays, const std::vector<int>& chosen) {
    Arrays picked;
    for (int position : chosen) picked.push_back(arrays[position]);
    return picked;
  }

  Function of_chosen(const Arrays& primals, const std::vector<int>& chosen) {
    return [&](const Arrays& given) {
      Arrays all = primals;
      for (size_t i = 0; i < chosen.size(); i++) all[chosen[i]] = given[i];
      return on_graph_(all);
    };
  }

  Function on_graph_;
};

struct Operand {
  mx::Shape shape;
  mx::Dtype dtype;
  size_t block_bytes;  // 0 for a value that the whole tensor shares
  int replaces;        // for an output, the input whose memory it may take, or -1

  bool fits(const array& given) const { return given.dtype() == dtype && given.shape() == shape; }
};

// A kernel for tensors of one size. Its operands are the numbers, the inputs and the outputs.
struct Kernel {
  void (*body)(char* const* arrays, long first, long size, long blocks);
  size_t size, numbers, inputs, outputs;
  std::vector<Operand> operands;
  PyObject* on_graph;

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
    auto length = [&](size_t i) { return operands[i].block_bytes ? blocks * operands[i].block_bytes : memory[i].bytes; };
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

// Its inputs are the numbers and then each tensor's inputs, and its outputs each tensor's.
class Generated : public Transformable {
 public:
  Generated(mx::Stream stream, const Kernel& kernel) : Transformable(stream, kernel.on_graph), kernel_(kernel) {}

  const char* name() const override { return "GeneratedKernel"; }

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    const Kernel& kernel = kernel_;
    const size_t tensors = outputs.size() / kernel.outputs;
    find_memory(inputs, outputs);
    std::vector<Memory> memory;
    memory.reserve(tensors * kernel.operands.size());
    for (size_t tensor = 0; tensor < tensors; tensor++) {
      for (size_t i = 0; i < kernel.numbers; i++) memory.emplace_back(inputs[i]);
      for (size_t i = 0; i < kernel.inputs; i++) memory.emplace_back(input(inputs, tensor, i));
      for (size_t i = 0; i < kernel.outputs; i++) memory.emplace_back(outputs[tensor * kernel.outputs + i]);
    }
    mx::cpu::get_command_encoder(stream()).dispatch([&kernel, tensors, memory = std::move(memory)] {
      const size_t chunks = divide_up(kernel.size, CHUNK);
      auto work = [&](size_t item) { kernel.run_chunk(&memory[item / chunks * kernel.operands.size()], item % chunks); };
      if (tensors * kernel.size > CHUNK) return pool.run(tensors * chunks, work);
      for (size_t item = 0; item < tensors; item++) work(item);
    });
  }

 private:
  const array& input(const Arrays& inputs, size_t tensor, size_t position) const {
    return inputs[kernel_.numbers + tensor * kernel_.inputs + position];
  }

  void find_memory(const Arrays& inputs, Arrays& outputs) const {
    // Every output holds the inputs, which would make each look shared. MLX is about to drop these
    // copies itself, unless a transformation still needs the graph.
    for (array& output : outputs) {
      if (&output.inputs() != &inputs && !output.is_tracer()) output.inputs().clear();
    }
    try {
      for (size_t i = 0; i < outputs.size(); i++) {
        const int replaces = kernel_.operands[kernel_.numbers + kernel_.inputs + i % kernel_.outputs].replaces;
        const array* old = replaces < 0 ? nullptr : &input(inputs, i / kernel_.outputs, replaces);
        if (old && can_overwrite(*old)) outputs[i].copy_shared_buffer(*old);
        else outputs[i].set_data(mx::allocator::malloc(outputs[i].nbytes()));
        if (!outputs[i].buffer().ptr()) throw std::bad_alloc();
      }
    } catch (...) {
      for (array& output : outputs) output.inputs() = inputs;
      throw;
    }
  }

  // A slice must not keep a far larger buffer alive.
  static bool can_overwrite(const array& old) {
    return old.is_donatable() && Memory::lies_densely(old) && old.buffer_size() <= old.nbytes() + 16384;
  }

  const Kernel& kernel_;
};

// The square of any float32 fits a double, so one pass can neither overflow nor underflow.
class Norm : public Transformable {
 public:
  using Transformable::Transformable;
  using Sum = double (*)(const char*, size_t);

  const char* name() const override { return "GlobalNorm"; }

  static Sum sum_for(mx::Dtype dtype) {
    if (dtype == mx::float32) return sum_of_squares<float, [](float x) { return x; }>;
    if (dtype == mx::bfloat16) return sum_of_squares<uint16_t, [](uint x) { return bits_as<float>(x << 16); }>;
    if (dtype == mx::float16) return sum_of_squares<uint16_t, [](uint x) { return from_float16(x); }>;
    return nullptr;
  }

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    struct Piece {
      Memory memory;
      Sum sum;
      size_t item, first, count;
    };
    std::vector<Piece> pieces;
    for (const array& x : inputs) {
      const Memory memory(x, true);
      for (size_t first = 0; first < x.size(); first += CHUNK) {
        pieces.push_back({memory, sum_for(x.dtype()), x.itemsize(), first, std::min(CHUNK, x.size() - first)});
      }
    }
    outputs[0].set_data(mx::allocator::malloc(sizeof(float)));
    mx::cpu::get_command_encoder(stream()).dispatch([pieces = std::move(pieces), result = outputs[0].data<float>()] {
      std::vector<double> sums(pieces.size());
      pool.run(pieces.size(), [&](size_t i) {
        const auto& [memory, sum, item, first, count] = pieces[i];
        const size_t start = first * item, length = divide_up(count, LANES) * LANES * item;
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
  static constexpr size_t LANES = 32;

  template <typename Stored, auto widen>
  static double sum_of_squares(const char* data, size_t count) {
    const Stored* values = reinterpret_cast<const Stored*>(data);
    double lanes[LANES] = {}, total = 0;
    for (size_t first = 0; first < count; first += LANES) {
#pragma omp simd
      for (size_t lane = 0; lane < LANES; lane++) {
        const double value = widen(values[first + lane]);
        lanes[lane] += value * value;
      }
    }
    for (double lane : lanes) total += lane;
    return total;
  }
};

mx::Stream cpu_stream() { return mx::default_stream(mx::Device::cpu); }

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void start(size_t header_bytes, PyObject* array_type, PyObject* new_array) {
  Py_IncRef(array_type), Py_IncRef(new_array);
  python::header_bytes = header_bytes, python::array_type = array_type, python::new_array = new_array;
}

void use_threads(int count) { pool.threads = count; }

// A kernel is never freed: a lazy array or a compiled function may use it at any later time.
const Kernel* prepare(void* body, size_t size, size_t numbers, size_t inputs, PyObject* examples,
                      const int* block_bytes, const int* replaces, PyObject* on_graph) {
  const Arrays arrays = python::unwrap_all(examples);
  auto* kernel = new Kernel{decltype(Kernel::body)(body), size, numbers, inputs, arrays.size() - numbers - inputs, {}, on_graph};
  for (size_t i = 0; i < arrays.size(); i++) {
    kernel->operands.push_back({arrays[i].shape(), arrays[i].dtype(), size_t(block_bytes[i]), replaces[i]});
  }
  Py_IncRef(on_graph);
  return kernel;
}

// A column of lazy arrays for each output, or None if an array does not fit the kernel.
PyObject* launch(const Kernel* kernel, PyObject* number_list, PyObject* columns, size_t tensors) {
  return python::guarded([&] {
    const Arrays numbers = python::unwrap_all(number_list);
    const Operand *input_forms = &kernel->operands[kernel->numbers], *output_forms = input_forms + kernel->inputs;
    python::Object results(PyList_New(kernel->outputs));
    for (size_t i = 0; i < kernel->outputs; i++) {
      PyList_SetItem(results.get(), i, python::Object(PyList_New(tensors)).release());
    }
    const mx::Stream stream = cpu_stream();
    const size_t share = std::max<size_t>(1, std::min(OUTPUTS_PER_NODE / kernel->outputs, CHUNK / kernel->size));
    for (size_t first = 0; first < tensors; first += share) {
      Arrays inputs = numbers;
      std::vector<mx::Shape> shapes;
      std::vector<mx::Dtype> dtypes;
      for (size_t tensor = first; tensor < std::min(tensors, first + share); tensor++) {
        for (size_t i = 0; i < kernel->inputs; i++) {
          inputs.push_back(python::unwrap(PyList_GetItem(PyList_GetItem(columns, i), tensor)));
          if (!input_forms[i].fits(inputs.back())) return python::none();
        }
        for (size_t i = 0; i < kernel->outputs; i++) {
          shapes.push_back(output_forms[i].shape), dtypes.push_back(output_forms[i].dtype);
        }
      }
      const Arrays outputs = array::make_arrays(std::move(shapes), dtypes, std::make_shared<Generated>(stream, *kernel), inputs);
      for (size_t i = 0; i < outputs.size(); i++) {
        PyObject* column = PyList_GetItem(results.get(), i % kernel->outputs);
        PyList_SetItem(column, first + i / kernel->outputs, python::wrap(outputs[i]).release());
      }
    }
    return results;
  });
}

// The lazy norm of a list of arrays, or None if one has another dtype. `on_graph` must live on.
PyObject* norm(PyObject* list, PyObject* on_graph) {
  return python::guarded([&] {
    Arrays arrays = python::unwrap_all(list);
    for (const array& x : arrays) {
      if (!Norm::sum_for(x.dtype())) return python::none();
    }
    return python::wrap(array({}, mx::float32, std::make_shared<Norm>(cpu_stream(), on_graph), std::move(arrays)));
  });
}
}
#pragma GCC visibility pop
