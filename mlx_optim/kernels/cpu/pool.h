// Threads of our own. OpenMP's would compete with those of any other library that uses it.

#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

class Pool {
 public:
  std::atomic<int> threads{1};

  // Calls `work` once for each number below `count`. The caller takes part and waits only for
  // workers that have joined, so a busy pool, or one lost in a fork, is merely slower.
  void run(size_t count, const std::function<void(size_t)>& work) {
    Job job{count, work};
    std::unique_lock turn(turn_, std::try_to_lock);
    if (count < 2 || threads < 2 || !turn) return job.drain();
    start_workers();
    publish(&job);
    job.drain();
    publish(nullptr);
    while (job.helpers.load(std::memory_order_acquire)) std::this_thread::yield();
  }

 private:
  struct Job {
    size_t count;
    const std::function<void(size_t)>& work;
    std::atomic<size_t> next{0};
    std::atomic<int> helpers{0};

    void drain() {
      for (size_t item; (item = next.fetch_add(1, std::memory_order_relaxed)) < count;) work(item);
    }
  };

  void start_workers() {
    try {
      for (; workers_ < threads - 1; workers_++)
        std::thread(&Pool::serve, this, workers_ + 1).detach();
    } catch (const std::system_error&) {
      threads = workers_ + 1;
    }
  }

  void publish(Job* job) {
    {
      std::lock_guard lock(mutex_);
      job_ = job;
      if (job) published_++;
    }
    if (job) wake_.notify_all();
  }

  void serve(int rank) {
    using Clock = std::chrono::steady_clock;
    for (uint64_t seen = 0;;) {
      // The next tensor usually follows sooner than a sleeping thread could wake.
      const auto until = Clock::now() + std::chrono::microseconds(100);
      while (published_ == seen && Clock::now() < until) std::this_thread::yield();
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [&] { return published_ != seen; });
      seen = published_;
      Job* job = job_;
      if (!job || rank >= threads) continue;
      job->helpers++;
      lock.unlock();
      job->drain();
      job->helpers.fetch_sub(1, std::memory_order_release);
    }
  }

  std::mutex turn_, mutex_;
  std::condition_variable wake_;
  std::atomic<uint64_t> published_{0};
  Job* job_ = nullptr;
  int workers_ = 0;
};

// Never destroyed, since its threads outlive the interpreter.
static Pool& pool = *new Pool;
