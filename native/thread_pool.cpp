#include "thread_pool.h"

#include <chrono>

namespace fleetwing {
namespace {

// Long enough to bridge the Python between two steps, since waking a thread costs about as much.
constexpr int kWorkerAwakeMicroseconds = 1000;
// A task that is this late was probably paused. Sleeping frees a core for it.
constexpr int kCallerAwakeMicroseconds = 200;
constexpr int kSpins = 512;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Takes the first or the last task of a range; -1 if it is empty.
int claim(std::atomic<uint64_t>& range, bool first) {
  uint64_t seen = range.load(std::memory_order_relaxed);
  while (true) {
    const uint32_t begin = uint32_t(seen), end = uint32_t(seen >> 32);
    if (begin >= end) return -1;
    const uint64_t rest = first ? seen + 1 : seen - (uint64_t(1) << 32);
    if (range.compare_exchange_weak(seen, rest, std::memory_order_acquire, std::memory_order_relaxed)) {
      return int(first ? begin : end - 1);
    }
  }
}

}  // namespace

template <class Ready>
void ThreadPool::Signal::wait(int microseconds_awake, const Ready& ready) {
  for (int spin = 0; spin < kSpins; ++spin) {
    if (ready()) return;
    relax();
  }
  const auto bedtime = std::chrono::steady_clock::now() + std::chrono::microseconds(microseconds_awake);
  while (std::chrono::steady_clock::now() < bedtime) {
    if (ready()) return;
    std::this_thread::yield();
  }
  std::unique_lock lock(mutex_);
  ++sleepers_;
  condition_.wait(lock, ready);
  --sleepers_;
}

// The condition was changed before this reads `sleepers_`, and a sleeper counts itself before it
// checks the condition, so one of the two always sees the other.
void ThreadPool::Signal::notify() {
  if (sleepers_ == 0) return;
  {
    std::lock_guard lock(mutex_);
  }
  condition_.notify_all();
}

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++jobs_;
  started_.notify();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int tasks, const void* body, Call call) {
  body_ = body;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const auto boundary = [&](uint64_t thread) { return (tasks * thread + size() - 1) / size(); };
  for (int thread = 0; thread < size(); ++thread) {
    shares_[thread].range.store(boundary(thread) | boundary(thread + 1) << 32, std::memory_order_release);
  }
  ++jobs_;
  started_.notify();
  work(0);
  finished_.wait(kCallerAwakeMicroseconds, [&] { return unfinished_ == 0; });
  if (failed_.exchange(false)) std::rethrow_exception(failure_);
}

void ThreadPool::work(int thread) {
  int done = 0;
  for (int offset = 0; offset < size(); ++offset) {
    std::atomic<uint64_t>& range = shares_[(thread + offset) % size()].range;
    // The job is read only after a claim, which keeps it from ending and so from being replaced.
    for (int task; (task = claim(range, offset == 0)) >= 0; ++done) {
      try {
        call_(body_, task, thread);
      } catch (...) {
        if (!failed_.exchange(true)) failure_ = std::current_exception();
      }
    }
  }
  if (done > 0 && (unfinished_ -= done) == 0) finished_.notify();
}

void ThreadPool::serve(int thread) {
  for (uint64_t seen = 0;;) {
    started_.wait(kWorkerAwakeMicroseconds, [&] { return jobs_ != seen; });
    seen = jobs_;
    if (stopping_) return;
    work(thread);
  }
}

}  // namespace fleetwing
