// Times the pool by itself, with one thread pinned to each CPU given (the first is the host's):
//
//   c++ -std=c++20 -O2 -pthread -Inative benchmarks/pool_speed.cpp native/system/pool.cpp native/system/os.cpp -o
//   /tmp/pool_speed /tmp/pool_speed 0 1 2 3
//
// It prints what a job costs beyond its tasks, and the speed of a load shaped like decoding.
#include <cstdio>
#include <cstdlib>

#include "system/pool.hpp"

using hotset::Pool;
using namespace std::chrono_literals;

namespace {

// Work that takes longer when its thread is off the core, as a wait on the clock would not: about 1 ns a step.
void compute(int steps) {
  uint64_t value = 1;
  for (int step = 0; step < steps; ++step) {
    value *= value;
    asm volatile("" : "+r"(value));
  }
}

template <class F>
double microseconds_each(Pool::Clock::duration span, F f) {
  const auto start = Pool::Clock::now();
  int count = 0;
  for (; Pool::Clock::now() - start < span; ++count) f();
  return std::chrono::duration<double, std::micro>(Pool::Clock::now() - start).count() / count;
}

}  // namespace

int main(int count, char** words) {
  if (count < 2) return std::fputs("usage: pool_speed CPU...\n", stderr), 2;
  std::vector<Pool::Cpu> workers;
  for (int i = 2; i < count; ++i) workers.emplace_back(std::atoi(words[i]));
  Pool pool(std::atoi(words[1]), workers);
  pool.pin_host();

  const double task = microseconds_each(100ms, [] { compute(5'000); });
  const double job = microseconds_each(100ms, [&] { pool.run(pool.threads(), [](int, int) { compute(5'000); }); });
  const double token = microseconds_each(1500ms, [&] {
    for (int op = 0; op < 200; ++op) pool.run(4 * pool.threads(), [](int, int) { compute(15'000); });
    compute(300'000);  // Python's turn
  });
  std::printf("dispatch %.2f us, %.1f tokens/s\n", job - task, 1e6 / token);
}
