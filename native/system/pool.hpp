// The pool: a host thread and its workers share out one job of numbered tasks at a time.
//
// Every task of the pool's life has a ticket, a 64-bit number that only grows, and a job is a range of tickets. The
// range is cut into one contiguous share a thread. A thread works through its own share, which keeps its reads
// sequential, and then takes from the far ends of the others', which they have not prefetched. Three things follow:
//  - Starting a job writes one cache line. Nothing is reset, since a share's cursor from an earlier job lies below it.
//  - A worker that wakes late claims nothing: every cursor has passed the tickets of a finished job.
//  - A job ends when its tasks have ended, so nobody waits for a worker that is parked, slow or off its core.
//
// Only a thread that loses its core in the middle of a task holds the others up. So workers offer their core between
// tasks, before the scheduler would take it, and the host, which cannot be done without, leaves a core that it shares.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "system/os.hpp"

namespace hotset {

class Pool {
 public:
  using Clock = std::chrono::steady_clock;
  using Cpu = std::optional<int>;  // empty: not pinned

  // Longer than the gap between two steps, and than a run of layers in which a GPU needs no help.
  static constexpr std::chrono::microseconds kSpin{2000};

  // A pinned thread whose core turns out to be shared may move to the `spare` CPUs. Waits spin for `spin`, then sleep.
  Pool(Cpu host, const std::vector<Cpu>& workers, std::vector<int> spare = {}, Clock::duration spin = kSpin);
  ~Pool() { close(); }
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  // The workers and the host.
  int threads() const { return static_cast<int>(seats_.size()); }

  // Calls f(task, thread) once for each task below `tasks`, and returns when all have returned and their writes are
  // visible. The caller is thread 0. One job at a time; f must not throw or call run().
  template <class F>
  void run(int tasks, F&& f) {
    auto call = [&f](int task, int thread) { f(task, thread); };
    dispatch(tasks, &call, [](void* context, int task, int thread) noexcept {
      (*static_cast<decltype(call)*>(context))(task, thread);
    });
  }

  // For a task: while its thread next waits, it is to fetch the start of this memory into its cache. Replaces any
  // earlier request.
  void fetch_when_idle(int thread, std::span<const uint8_t> memory) {
    seats_[thread].wanted = memory.first(std::min(memory.size(), kMostFetched));
  }

  // Pins the calling thread, which is to be the one that calls run(). Threads that it starts inherit its one CPU.
  void pin_host();

  // Parks the workers now, without the spin. The next job wakes them.
  void rest() { job_.resting.store(true, std::memory_order_relaxed); }

  // Ends the workers, and unpins the host if it is the caller. Later jobs run on their caller alone.
  void close();

 private:
  using Function = void (*)(void* context, int task, int thread) noexcept;
  static constexpr size_t kMostFetched = 128 << 10;  // half of the smallest second-level caches
  static constexpr size_t kLine = 128;               // processors fetch 64-byte lines in pairs

  // Where threads sleep until a condition holds. The condition is written and read in sequentially consistent order,
  // so either the sleeper sees it or wake() sees the sleeper.
  class alignas(kLine) Gate {
   public:
    template <class Ready>
    void sleep_until(Ready ready);
    void wake();

   private:
    std::atomic<uint32_t> word_{0};  // odd while someone may be asleep
  };

  // Written by the host, and spun on by the workers. Storing `end` publishes the rest.
  struct alignas(kLine) Job {
    std::atomic<uint64_t> begin{0}, end{0};
    Function function = nullptr;  // these two are read only by the holder of a ticket, which keeps the job alive
    void* context = nullptr;
    std::atomic<bool> resting{true}, closing{false};
  };

  struct Seat {
    alignas(kLine) std::atomic<uint64_t> cursor{0};    // the next ticket of this thread's share, if not below the share
    std::atomic<uint64_t> taken{0};                    // likewise, but it counts only the tickets that others took
    alignas(kLine) std::atomic<uint64_t> finished{0};  // tasks that this thread has ever run
    std::atomic<Clock::duration> away{};               // time for which this worker has ever given its core to others
    alignas(kLine) Clock::time_point offered;          // when this worker last offered its core; its own
    std::span<const uint8_t> wanted;                   // see fetch_when_idle; its own
    alignas(kLine) std::thread thread;                 // this and the rest are the host's
    Cpu cpu;
    Clock::duration away_reviewed{};
    int crowded = 0;  // reviews in a row at which the thread had been sharing its core
  };

  void dispatch(int tasks, void* context, Function function);
  void work(int thread, uint64_t begin, uint64_t end);
  void idle(Seat& seat);
  void await_tasks(uint64_t end);
  void serve(int thread);
  void await_job(Seat& seat, uint64_t seen);
  void offer_core(Seat& seat, Clock::time_point now);
  void watch_host();
  void review_seats(Clock::duration period);
  void pin(int thread, bool with_spare = false);

  Job job_;
  Gate work_gate_, done_gate_;
  std::vector<Seat> seats_;  // the host's comes first
  const std::vector<int> allowed_, spare_;
  const Clock::duration spin_;

  // The host's record of its own core.
  alignas(kLine) std::optional<os::Thread> pinned_host_;
  Clock::time_point sampled_, reviewed_;
  os::Usage usage_;
};

}  // namespace hotset
