#include "system/pool.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include "system/trace.hpp"

namespace hotset {
namespace {

using namespace std::chrono_literals;
constexpr auto relaxed = std::memory_order_relaxed;

// A worker offers its core this often. Linux's shortest time slice is 700 us, and an offer that nobody takes costs
// under a microsecond. With nothing to do it offers sooner, since the thread that it is waiting for may need the core.
constexpr auto kOfferWorking = 500us;
constexpr auto kOfferIdle = 100us;

constexpr auto kSample = 4ms;     // how often the host asks how much of its core it has had
constexpr auto kReview = 24ms;    // several time slices, so that a rival shows in every period
constexpr int kCrowdedShare = 5;  // a core is shared if its thread loses a fifth of a period
constexpr int kPatience = 2;      // periods in a row before a thread is moved

constexpr size_t kIdleFetch = 1024;  // bytes between two looks at what a thread waits for

// Takes the next of the tickets from `first` to `last`, and returns it; or `last`, if none is left.
uint64_t claim(std::atomic<uint64_t>& cursor, uint64_t first, uint64_t last) {
  for (uint64_t seen = cursor.load(relaxed);;) {
    const uint64_t ticket = std::max(seen, first);
    if (ticket >= last) return last;
    if (cursor.compare_exchange_weak(seen, ticket + 1, relaxed)) return ticket;
  }
}

}  // namespace

template <class Ready>
void Pool::Gate::sleep_until(Ready ready) {
  while (!ready()) {
    const uint32_t word = word_.fetch_or(1) | 1;
    if (!ready()) os::wait(word_, word);
  }
}

void Pool::Gate::wake() {
  uint32_t word = word_.load();
  if (word % 2 && word_.compare_exchange_strong(word, word + 1)) os::wake_all(word_);
}

Pool::Pool(Cpu host, const std::vector<Cpu>& workers, std::vector<int> spare, Clock::duration spin)
    : seats_(workers.size() + 1), allowed_(os::allowed_cpus()), spare_(std::move(spare)), spin_(spin) {
  seats_[0].cpu = host;
  try {
    for (int thread = 1; thread < threads(); ++thread) {
      seats_[thread].cpu = workers[thread - 1];
      seats_[thread].thread = os::start_thread("hotset-pool-" + std::to_string(thread), [=, this] { serve(thread); });
      pin(thread);
    }
  } catch (...) {
    close();
    throw;
  }
}

void Pool::pin_host() {
  if (!seats_[0].cpu) return;
  pinned_host_ = os::current_thread();
  pin(0);
}

void Pool::close() {
  job_.closing.store(true);
  work_gate_.wake();
  for (Seat& seat : seats_) {
    if (seat.thread.joinable()) seat.thread.join();
  }
  if (std::exchange(pinned_host_, std::nullopt) == os::current_thread()) os::confine(os::current_thread(), allowed_);
}

// ---- A job

void Pool::dispatch(int tasks, void* context, Function function) {
  if (pinned_host_) watch_host();
  if (tasks <= 1 || threads() == 1) {
    for (int task = 0; task < tasks; ++task) function(context, task, 0);
    return;
  }
  const uint64_t begin = job_.end.load(relaxed), end = begin + tasks;
  job_.function = function;
  job_.context = context;
  job_.resting.store(false, relaxed);
  job_.begin.store(begin, relaxed);
  job_.end.store(end);
  work_gate_.wake();
  work(0, begin, end);
  await_tasks(end);
}

void Pool::work(int thread, uint64_t begin, uint64_t end) {
  Seat& seat = seats_[thread];
  const uint64_t shares = seats_.size();
  const auto edge = [&](uint64_t share) { return begin + ((end - begin) * share + shares - 1) / shares; };
  uint64_t unreported = 0;
  const auto report = [&] {
    if (unreported == 0) return;
    seat.finished.store(seat.finished.load(relaxed) + std::exchange(unreported, 0));
    if (thread != 0) done_gate_.wake();
  };
  for (uint64_t visited = 0, share = thread; visited < shares; ++visited, share = share + 1 == shares ? 0 : share + 1) {
    const uint64_t first = edge(share), last = edge(share + 1);
    // A ticket is the right to one task of the share: for its owner the first that is left, and for others the last.
    for (uint64_t own = first; claim(seats_[share].cursor, first, last) < last;) {
      const uint64_t task = visited == 0 ? own++ : first + last - 1 - claim(seats_[share].taken, first, last);
      job_.function(job_.context, static_cast<int>(task - begin), thread);
      ++unreported;
      if (thread == 0) continue;
      if (const auto now = Clock::now(); now - seat.offered > kOfferWorking) {
        report();
        offer_core(seat, now);
      }
    }
    report();
  }
}

void Pool::idle(Seat& seat) {
  const size_t bytes = std::min(seat.wanted.size(), kIdleFetch);
  if (bytes == 0) return os::relax();
  for (size_t offset = 0; offset < bytes; offset += 64) __builtin_prefetch(&seat.wanted[offset], 0, 2);
  seat.wanted = seat.wanted.subspan(bytes);
}

void Pool::await_tasks(uint64_t end) {
  const auto done = [&] {
    uint64_t finished = 0;
    for (const Seat& seat : seats_) finished += seat.finished.load();
    return finished == end;
  };
  if (done()) return;
  for (const auto deadline = Clock::now() + spin_; !done(); idle(seats_[0])) {
    if (Clock::now() >= deadline) return done_gate_.sleep_until(done);
  }
}

// ---- A worker

void Pool::serve(int thread) {
  for (uint64_t end = 0;;) {
    await_job(seats_[thread], end);
    if (job_.closing.load()) return;
    end = job_.end.load();
    // If the host has gone on to another job since, its `begin` is at or past this `end`.
    if (const uint64_t begin = job_.begin.load(relaxed); begin < end) {
      const trace::Span span("work", thread);
      work(thread, begin, end);
    }
  }
}

void Pool::await_job(Seat& seat, uint64_t seen) {
  const auto ready = [&] { return job_.end.load() != seen || job_.closing.load(); };
  for (const auto idle_since = Clock::now(); !ready(); idle(seat)) {
    const auto now = Clock::now();
    if (now - idle_since >= spin_ || job_.resting.load(relaxed)) {
      work_gate_.sleep_until(ready);
      seat.offered = Clock::now();
    } else if (now - std::max(seat.offered, idle_since) > kOfferIdle) {
      offer_core(seat, now);
    }
  }
}

void Pool::offer_core(Seat& seat, Clock::time_point now) {
  std::this_thread::yield();
  seat.offered = Clock::now();
  if (const auto away = seat.offered - now; away > kOfferIdle) seat.away.store(seat.away.load(relaxed) + away, relaxed);
}

// ---- Shared cores. Only the pinned host runs this, between jobs.

void Pool::watch_host() {
  const auto now = Clock::now();
  if (now - sampled_ < kSample || pinned_host_ != os::current_thread()) return;
  const os::Usage usage = os::thread_usage();
  // Time off the core is a rival's only if the host did not sleep.
  if (usage.preemptions > usage_.preemptions && usage.sleeps == usage_.sleeps) {
    seats_[0].away.store(seats_[0].away.load(relaxed) + (now - sampled_) - (usage.running - usage_.running), relaxed);
  }
  usage_ = usage;
  sampled_ = now;
  if (now - reviewed_ >= kReview) review_seats(now - std::exchange(reviewed_, now));
}

void Pool::review_seats(Clock::duration period) {
  for (Seat& seat : seats_) {
    const auto away = seat.away.load(relaxed);
    const bool crowded = (away - std::exchange(seat.away_reviewed, away)) * kCrowdedShare > period;
    seat.crowded = crowded ? std::min(seat.crowded, kPatience) + 1 : 0;
  }
  Seat& host = seats_[0];
  const auto calm =
      std::find_if(seats_.begin() + 1, seats_.end(), [](Seat& seat) { return seat.cpu && !seat.crowded; });
  if (host.crowded >= kPatience && calm != seats_.end()) {
    std::swap(host.cpu, calm->cpu);
    host.crowded = 0;
    pin(static_cast<int>(calm - seats_.begin()));
    pin(0);
  }
  for (int thread = 0; thread < threads(); ++thread) {
    if (seats_[thread].crowded == kPatience && !spare_.empty()) pin(thread, /*with_spare=*/true);
  }
}

void Pool::pin(int thread, bool with_spare) {
  Seat& seat = seats_[thread];
  std::vector<int> cpus = seat.cpu ? std::vector{*seat.cpu} : allowed_;
  if (with_spare) cpus.insert(cpus.end(), spare_.begin(), spare_.end());
  os::confine(thread == 0 ? os::current_thread() : seat.thread.native_handle(), cpus);
}

}  // namespace hotset
