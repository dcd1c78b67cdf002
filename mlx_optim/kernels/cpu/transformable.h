#pragma once

#include "memory.h"
#include "mlx/primitives.h"
#include "mlx/transforms.h"
#include "python.h"

[[noreturn]] static void refuse_gpu() {
  throw std::runtime_error("[mlx_optim] This node can run only on the CPU.");
}

// Inside mx.compile, an mx.grad or mx.vmap around the update cannot be detected. So this primitive
// implements those transformations with the fallback.
class Transformable : public mx::Primitive {
 public:
  Transformable(mx::Stream stream, PyObject* on_fallback)
      : Primitive(stream),
        on_fallback_([on_fallback](const Arrays& x) { return python::call(on_fallback, x); }) {}

  void eval_gpu(const Arrays&, Arrays&) override { refuse_gpu(); }

  Arrays vjp(const Arrays& primals, const Arrays& cotangents, const std::vector<int>& chosen,
             const Arrays&) override {
    return mx::vjp(of_chosen(primals, chosen), pick(primals, chosen), cotangents).second;
  }

  Arrays jvp(const Arrays& primals, const Arrays& tangents,
             const std::vector<int>& chosen) override {
    return mx::jvp(of_chosen(primals, chosen), pick(primals, chosen), tangents).second;
  }

  std::pair<Arrays, std::vector<int>> vmap(const Arrays& inputs,
                                           const std::vector<int>& axes) override {
    Arrays outputs = mx::vmap(on_fallback_, axes)(inputs);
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
      return on_fallback_(all);
    };
  }

  Function on_fallback_;
};
