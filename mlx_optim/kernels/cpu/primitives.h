// The lazy nodes that run a kernel, in place wherever nobody else holds the old array.

#pragma once

#include "kernel.h"
#include "transformable.h"

using SharedKernel = std::shared_ptr<const Kernel>;

// Limits memory use. MLX allocates up to fifty nodes ahead of the running one, but only ten of its
// "tasks" ahead. So a kernel queues more empty tasks the larger its new outputs are, and MLX waits
// for a large kernel to finish.
static void hold_back(mx::Stream stream, size_t allocated) {
  const size_t tasks = std::min<size_t>(11, allocated >> 17);
  for (size_t i = 0; i < tasks; i++) {
    mx::scheduler::notify_new_task(stream);
    mx::scheduler::enqueue(stream, [stream] { mx::scheduler::notify_task_completion(stream); });
  }
}

// A node that runs a kernel. It takes the numbers and then each tensor's inputs, and gives each
// tensor's outputs.
class Generated : public Transformable {
 public:
  Generated(mx::Stream stream, const Kernel& kernel)
      : Transformable(stream, kernel.on_fallback), kernel_(kernel) {}

  const char* name() const override { return "GeneratedKernel"; }

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    // Every output holds the inputs, which would make each look shared. MLX is about to drop these
    // copies itself, unless a transformation still needs the graph.
    for (array& output : outputs) {
      if (&output.inputs() != &inputs && !output.is_tracer()) output.inputs().clear();
    }
    try {
      size_t allocated = 0;
      for (size_t i = 0; i < outputs.size(); i++) {
        const array* spare = kernel_.spare_for(i, inputs);
        spare ? outputs[i].copy_shared_buffer(*spare) : allocate(outputs[i]);
        allocated += spare ? 0 : outputs[i].nbytes();
      }
      kernel_.dispatch(stream(), inputs, outputs);
      hold_back(stream(), allocated);
    } catch (...) {
      for (array& output : outputs) output.inputs() = inputs;
      throw;
    }
  }

 private:
  const Kernel& kernel_;
  const SharedKernel kept_ = kernel_.shared_from_this();
};

// For many small tensors, MLX's bookkeeping costs more than the kernel, and it grows with a node's
// inputs times its outputs. So this node takes all the inputs and has one output, the "parcel",
// which points to the results. `Unpack` nodes take only the parcel, and output those results.
class Parcel : public mx::Primitive {
 public:
  Parcel(mx::Stream stream, const Kernel& kernel) : Primitive(stream), kernel_(kernel) {}

  const char* name() const override { return "GeneratedKernel"; }
  void eval_gpu(const Arrays&, Arrays&) override { refuse_gpu(); }

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    auto results = std::make_shared<Arrays>();
    const size_t count = (inputs.size() - kernel_.numbers) / kernel_.inputs * kernel_.outputs;
    results->reserve(count + inputs.size());
    for (size_t i = 0; i < count; i++) {
      if (const array* spare = kernel_.spare_for(i, inputs)) {
        results->push_back(*spare);
      } else {
        allocate(results->emplace_back(kernel_.output(i).shape, kernel_.output(i).dtype, nullptr,
                                       Arrays{}));
      }
    }
    // The parcel's buffer holds the address of the results, and keeps them alive.
    array address(uint64_t(results.get()));
    outputs[0].set_data({address.buffer(), [address, results](mx::allocator::Buffer) {}});
    kernel_.dispatch(stream(), inputs, *results);
    // The results keep the inputs alive too, which is far cheaper than MLX's way of doing so.
    if (!outputs[0].is_tracer())
      std::ranges::move(std::exchange(outputs[0].inputs(), {}), std::back_inserter(*results));
  }

 private:
  const Kernel& kernel_;
  const SharedKernel kept_ = kernel_.shared_from_this();
};

class Unpack : public mx::Primitive {
 public:
  Unpack(mx::Stream stream, size_t first) : Primitive(stream), first_(first) {}

  const char* name() const override { return "Unpack"; }
  void eval_gpu(const Arrays&, Arrays&) override { refuse_gpu(); }

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    const Arrays& results = **inputs[0].data<const Arrays*>();
    for (size_t i = 0; i < outputs.size(); i++) outputs[i].copy_shared_buffer(results[first_ + i]);
  }

 private:
  size_t first_;
};
