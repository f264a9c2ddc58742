// A persistent pool in which the calling thread works too.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace fleetwing {

// A work-stealing pool. Each thread starts on its own run of consecutive tasks, which keeps its reads in one stream,
// and then takes from the ends of the others' runs. A job is over when its tasks are, not when every thread
// has reported, so a thread that the system has paused holds up nobody unless it is inside a task.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return int(shares_.size()); }

  // Calls body(task, thread) for each task below `tasks`, and returns when all have. The first exception is rethrown.
  template <class Body>
  void for_each(int tasks, const Body& body) {
    if (tasks == 1 || size() == 1) {
      for (int task = 0; task < tasks; ++task) body(task, 0);
    } else if (tasks > 0) {
      run(tasks, &body, [](const void* of, int task, int thread) { (*static_cast<const Body*>(of))(task, thread); });
    }
  }

 private:
  using Call = void (*)(const void*, int, int);

  // One thread's unclaimed tasks: those from the low word up to the high word.
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};
  };

  // Where threads wait for a condition: they spin, then yield, then sleep.
  class alignas(128) Signal {
   public:
    template <class Ready>
    void wait(int microseconds_awake, const Ready& ready);
    void notify();

   private:
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable condition_;
  };

  void run(int tasks, const void* body, Call call);
  void work(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<uint64_t> jobs_{0};
  const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false}, failed_{false};
  std::exception_ptr failure_;
  alignas(128) std::atomic<int> unfinished_{0};
  Signal started_, finished_;
};

}  // namespace fleetwing
