#include "system/os.hpp"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <array>
#include <climits>

namespace hotset::os {
namespace {

// One cpu_set_t holds 1,024 CPUs, and a kernel may be built for 8,192.
using CpuMask = std::array<cpu_set_t, 8>;

// A new thread inherits its creator's mask, so blocking around its creation leaves no moment in which it takes a
// signal.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (int fault : {SIGBUS, SIGFPE, SIGILL, SIGSEGV}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &before_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_;
};

}  // namespace

void wait(const std::atomic<uint32_t>& word, uint32_t value) {
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, nullptr, nullptr, 0);
}

void wake_all(const std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
}

std::thread start_thread(const std::string& name, std::function<void()> body) {
  const SignalsBlocked blocked;
  std::thread thread(std::move(body));
  pthread_setname_np(thread.native_handle(), name.substr(0, 15).c_str());
  return thread;
}

Thread current_thread() { return pthread_self(); }

std::vector<int> allowed_cpus() {
  CpuMask mask{};
  sched_getaffinity(getpid(), sizeof mask, mask.data());
  std::vector<int> cpus;
  for (size_t cpu = 0; cpu < sizeof mask * CHAR_BIT; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof mask, mask.data())) cpus.push_back(static_cast<int>(cpu));
  }
  return cpus;
}

void confine(Thread thread, std::span<const int> cpus) {
  CpuMask mask{};
  for (int cpu : cpus) CPU_SET_S(cpu, sizeof mask, mask.data());
  pthread_setaffinity_np(thread, sizeof mask, mask.data());
}

Usage thread_usage() {
  timespec running{};  // the times in rusage advance only with the scheduler's tick
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &running);
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return {std::chrono::seconds(running.tv_sec) + std::chrono::nanoseconds(running.tv_nsec), usage.ru_nvcsw,
          usage.ru_nivcsw};
}

}  // namespace hotset::os
