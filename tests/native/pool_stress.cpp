// Many small jobs through the thread pool. Prints how many tasks did not run exactly once.
#include <chrono>
#include <iostream>
#include <random>

#include "thread_pool.h"

int main() {
  using namespace std::chrono_literals;
  std::mt19937 random(0);
  int faults = 0;
  for (int threads : {1, 2, 3, 5, 8}) {
    fleetwing::ThreadPool unused(threads), pool(threads);
    // None of these is atomic: the pool alone must order the writes, and the sanitizer checks that it does.
    std::vector<int> runs, per_thread(threads);
    for (int job = 0; job < 2000; ++job) {
      runs.assign(random() % 40, 0);
      // Pauses outlast the spinning, so that workers sleep between jobs, and the caller during one.
      if (job % 100 == 0) std::this_thread::sleep_for(3ms);
      pool.for_each(int(runs.size()), [&](int task, int thread) {
        if (job % 100 == 50) std::this_thread::sleep_for(thread ? 1ms : 200us);
        ++runs[task];
        ++per_thread.at(thread);
      });
      for (int count : runs) faults += count != 1;
    }
  }
  std::cout << faults << '\n';
}
