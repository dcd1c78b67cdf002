// Takes over the CPU stream's worker, and runs its work only while the calling thread is waiting.

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <future>
#include <mutex>

#include "mlx/scheduler.h"

namespace mx = mlx::core;

// The first members of `StreamThread`, in MLX's scheduler.cpp.
struct Worker {
  std::mutex mutex;
  std::queue<std::function<void()>> work;
};

static bool is_held = false;  // only the worker uses this

static bool is_asleep(int stat_file) {
  char text[128] = {};
  return pread(stat_file, text, sizeof(text) - 1, 0) > 0 && strrchr(text, ')')[2] == 'S';
}

static void run_in_turns(Worker& worker, int stat_file) {
  for (is_held = true; is_held;) {
    std::function<void()> next;
    if (is_asleep(stat_file)) {
      std::lock_guard lock(worker.mutex);
      if (!worker.work.empty()) {
        next = std::move(worker.work.front());
        worker.work.pop();
      }
    }
    next ? next() : void(usleep(20));
  }
  close(stat_file);
}

// Returns false if MLX no longer keeps its queue where `Worker` says.
extern "C" bool hold() {
  const mx::Stream stream = mx::default_stream(mx::Device::cpu);
  auto& worker = reinterpret_cast<Worker&>(mx::scheduler::scheduler().get_thread(stream));
  const int stat_file = open("/proc/thread-self/stat", O_RDONLY);
  auto found = std::make_shared<std::promise<bool>>();
  auto is_found = found->get_future();
  mx::scheduler::enqueue(stream, [&worker, stream, stat_file, found] {
    mx::scheduler::enqueue(stream, [] {});
    const bool is_usable = worker.work.size() == 1 && stat_file >= 0;
    found->set_value(is_usable);
    if (is_usable) run_in_turns(worker, stat_file);
  });
  return is_found.get();
}

extern "C" void release() {
  mx::scheduler::enqueue(mx::default_stream(mx::Device::cpu), [] { is_held = false; });
}
