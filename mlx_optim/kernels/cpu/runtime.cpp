// The entry points that Python calls. They build lazy nodes, and run nothing.

#include "norm.h"
#include "primitives.h"

// A node costs microseconds, so small tensors share one, but its cost is quadratic in its outputs.
constexpr size_t OUTPUTS_PER_NODE = 9;
constexpr size_t PARCEL_ELEMENTS = 1 << 19, PARCEL_TENSORS = 128;

static mx::Stream cpu_stream() { return mx::default_stream(mx::Device::cpu); }

// Appends one node's outputs. `array::make_arrays` does the same with three times the copying.
static void add_node(const std::shared_ptr<mx::Primitive>& primitive, const Arrays& inputs,
                     const Kernel& kernel, size_t tensors, Arrays& outputs) {
  const size_t first = outputs.size(), count = tensors * kernel.outputs;
  for (size_t i = 0; i < count; i++)
    outputs.emplace_back(kernel.output(i).shape, kernel.output(i).dtype, primitive, inputs);
  for (size_t i = 0; i < count; i++) {
    Arrays siblings;
    siblings.reserve(count - 1);
    for (size_t j = 0; j < count; j++) {
      if (j != i) siblings.push_back(outputs[first + j]);
    }
    outputs[first + i].set_siblings(std::move(siblings), i);
  }
}

// Each tensor's outputs, from the numbers and each tensor's inputs.
static Arrays nodes(const Kernel& kernel, Arrays inputs) {
  const mx::Stream stream = cpu_stream();
  const size_t tensors = (inputs.size() - kernel.numbers) / kernel.inputs;
  const size_t share = std::max<size_t>(1, OUTPUTS_PER_NODE / kernel.outputs);
  // A parcel could not be differentiated.
  const bool is_parcelled = tensors > share && std::ranges::none_of(inputs, &array::is_tracer);
  Arrays parcel, outputs;
  outputs.reserve(tensors * kernel.outputs);
  if (is_parcelled)
    parcel.emplace_back(mx::Shape{}, mx::uint64, std::make_shared<Parcel>(stream, kernel),
                        std::move(inputs));
  for (size_t first = 0; first < tensors; first += share) {
    const size_t count = std::min(share, tensors - first);
    if (is_parcelled) {
      add_node(std::make_shared<Unpack>(stream, outputs.size()), parcel, kernel, count, outputs);
    } else {
      Arrays own(inputs.begin(), inputs.begin() + kernel.numbers);
      std::copy_n(inputs.begin() + kernel.numbers + first * kernel.inputs, count * kernel.inputs,
                  std::back_inserter(own));
      add_node(std::make_shared<Generated>(stream, kernel), own, kernel, count, outputs);
    }
  }
  return outputs;
}

#pragma GCC visibility push(default)
extern "C" {

void start(size_t header_bytes, PyObject* array_type, PyObject* new_array) {
  Py_IncRef(array_type), Py_IncRef(new_array);
  python::header_bytes = header_bytes, python::array_type = array_type,
  python::new_array = new_array;
}

void use_threads(int count) { pool.threads = count; }

void reuse_memory(bool reuses) { reuses_memory = reuses; }

// Creates a kernel, which the caller must `release`. Lazy arrays and compiled functions hold their
// own references.
std::shared_ptr<Kernel>* prepare(size_t size, size_t numbers, size_t inputs, PyObject* examples,
                                 const int* replaces, size_t temporaries,
                                 const size_t* temporary_bytes, PyObject* on_fallback) {
  python::release_unwanted();
  const Arrays arrays = python::unwrap_all(examples);
  const auto kernel = std::make_shared<Kernel>();
  kernel->size = size, kernel->numbers = numbers, kernel->inputs = inputs;
  kernel->outputs = arrays.size() - numbers - inputs;
  for (size_t i = 0; i < arrays.size(); i++) {
    kernel->operands.push_back({arrays[i].shape(), arrays[i].dtype(), replaces[i]});
  }
  kernel->temporary_bytes.assign(temporary_bytes, temporary_bytes + temporaries);
  Py_IncRef(kernel->on_fallback = on_fallback);
  return new std::shared_ptr<Kernel>(kernel);
}

// Appends a pass, before the kernel's first launch.
void add_pass(std::shared_ptr<Kernel>* kernel, void* body, size_t size, size_t inputs, size_t count,
              const Pass::Argument* arguments, const Axes* axes, size_t parameter_count,
              const float* parameters) {
  (*kernel)->passes.push_back({decltype(Pass::body)(body), size, inputs,
                               {arguments, arguments + count}, {axes, axes + count},
                               {parameters, parameters + parameter_count}});
}

void release(std::shared_ptr<Kernel>* kernel) { delete kernel; }

// A column of lazy arrays for each output, or None if an array does not fit the kernel.
PyObject* launch(std::shared_ptr<Kernel>* shared, PyObject* number_list, PyObject* columns,
                 size_t tensors) {
  const auto& kernel = *shared;
  return python::guarded([&] {
    const Arrays numbers = python::unwrap_all(number_list);
    python::Object results(PyList_New(kernel->outputs));
    for (size_t i = 0; i < kernel->outputs; i++) {
      PyList_SetItem(results.get(), i, python::Object(PyList_New(tensors)).release());
    }
    const size_t share = std::clamp<size_t>(PARCEL_ELEMENTS / kernel->size, 1, PARCEL_TENSORS);
    for (size_t first = 0; first < tensors; first += share) {
      Arrays inputs = numbers;
      inputs.reserve(numbers.size() + share * kernel->inputs);
      for (size_t tensor = first; tensor < std::min(tensors, first + share); tensor++) {
        for (size_t i = 0; i < kernel->inputs; i++) {
          inputs.push_back(python::unwrap(PyList_GetItem(PyList_GetItem(columns, i), tensor)));
          if (!kernel->operands[kernel->numbers + i].fits(inputs.back())) return python::none();
        }
      }
      const Arrays outputs = nodes(*kernel, std::move(inputs));
      for (size_t i = 0; i < outputs.size(); i++) {
        PyObject* column = PyList_GetItem(results.get(), i % kernel->outputs);
        PyList_SetItem(column, first + i / kernel->outputs, python::wrap(outputs[i]).release());
      }
    }
    return results;
  });
}

// The lazy norm of a list of arrays, or None if a dtype is unsupported. The caller must keep
// `on_fallback` alive.
PyObject* norm(PyObject* list, PyObject* on_fallback) {
  return python::guarded([&] {
    Arrays arrays = python::unwrap_all(list);
    for (const array& x : arrays) {
      if (!Norm::sum_for(x.dtype())) return python::none();
    }
    return python::wrap(
        array({}, mx::float32, std::make_shared<Norm>(cpu_stream(), on_fallback), std::move(arrays)));
  });
}
}
#pragma GCC visibility pop
