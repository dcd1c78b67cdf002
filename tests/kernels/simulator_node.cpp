// A lazy node that calls the simulator when MLX evaluates it, so that a compiled step can hold it.

#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"
#include "python.h"

namespace mx = mlx::core;
using Arrays = std::vector<mx::array>;
using Callback = void (*)(const void* const* buffers);

struct Simulated : mx::Primitive {
  Callback callback;

  Simulated(mx::Stream stream, Callback callback) : Primitive(stream), callback(callback) {}
  const char* name() const override { return "CustomKernel"; }
  void eval_gpu(const Arrays&, Arrays&) override {}

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    std::vector<const void*> buffers;
    for (const auto& input : inputs) buffers.push_back(input.data<char>());
    for (auto& output : outputs) {
      output.set_data(mx::allocator::malloc(output.nbytes()));
      buffers.push_back(output.data<char>());
    }
    mx::cpu::get_command_encoder(stream()).dispatch(
        [callback = callback, buffers] { callback(buffers.data()); });
  }
};

extern "C" PyObject* node(Callback callback, PyObject* inputs, PyObject* examples,
                          size_t header_bytes, PyObject* array_type, PyObject* new_array) {
  python::header_bytes = header_bytes, python::array_type = array_type;
  python::new_array = new_array;
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (const auto& example : python::unwrap_all(examples)) {
    shapes.push_back(example.shape()), dtypes.push_back(example.dtype());
  }
  auto primitive = std::make_shared<Simulated>(mx::default_stream(mx::Device::cpu), callback);
  const Arrays given = python::unwrap_all(inputs);
  return python::wrap_all(mx::array::make_arrays(shapes, dtypes, primitive, given)).release();
}
