// Threads, futexes and CPU affinity, on Linux. With os_reads.hpp, this is what native code asks of the system.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <thread>
#include <vector>

namespace hotset::os {

using Thread = std::thread::native_handle_type;

// One turn of a spin loop: lets the core's other hardware thread run.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Sleeps while `word` holds `value`. May return early.
void wait(const std::atomic<uint32_t>& word, uint32_t value);
void wake_all(const std::atomic<uint32_t>& word);

// Starts a thread that leaves signals to the rest of the process. Names are cut to 15 bytes.
std::thread start_thread(const std::string& name, std::function<void()> body);
Thread current_thread();

// The CPUs that the process may use, even if the calling thread is pinned to one of them.
std::vector<int> allowed_cpus();

// Keeps a thread on these CPUs. Where the system refuses, the thread stays as it was: that costs speed alone.
void confine(Thread thread, std::span<const int> cpus);

// What the calling thread has had of its core so far.
struct Usage {
  std::chrono::nanoseconds running{};
  long sleeps = 0;
  long preemptions = 0;
};
Usage thread_usage();

}  // namespace hotset::os
