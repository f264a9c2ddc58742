// Many small jobs through the thread pool. Prints how many tasks did not run exactly once.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <random>

#include "cpu_context.h"

// Callers that share a pool, as the engines of a server do.
static int faults_by_turns() {
  fleetwing::ThreadPool pool(3);
  fleetwing::Turns turns;
  std::vector<int> runs(20);
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 3; ++caller) {
    callers.emplace_back([&] {
      for (int job = 0; job < 300; ++job) {
        std::lock_guard turn(turns);
        pool.for_each(int(runs.size()), [&](int task, int) { ++runs[task]; });
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  return int(std::ranges::count_if(runs, [](int count) { return count != 900; }));
}

int main() {
  using namespace std::chrono_literals;
  std::mt19937 random(0);
  int faults = faults_by_turns();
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
