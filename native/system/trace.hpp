// Spans of time on any thread of the process, recorded only while an instrument asks for them.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <typeinfo>
#include <vector>

namespace hotset::trace {

using Clock = std::chrono::steady_clock;  // Python's perf_counter reads the same one

struct Record {
  const char* name;  // a literal, or a type's name from typeid
  int index;         // the worker or the layer, or -1
  Clock::time_point begin, end;
};

// One thread's records. Its lock is contended only by `stop`.
struct Track {
  std::mutex lock;
  std::vector<Record> records;
};

constexpr size_t kMostRecords = 1 << 20;  // a thread; later ones are dropped

inline std::atomic<bool> recording{false};
inline std::mutex tracks_lock;
inline std::vector<std::shared_ptr<Track>> tracks;

inline void add(const Record& record) {
  thread_local const std::shared_ptr<Track> track = [] {
    const std::lock_guard held(tracks_lock);
    return tracks.emplace_back(std::make_shared<Track>());
  }();
  const std::lock_guard held(track->lock);
  if (track->records.size() < kMostRecords) track->records.push_back(record);
}

// Ends the recording, and hands over what each thread has recorded.
inline std::vector<Record> stop() {
  recording.store(false);
  std::vector<Record> all;
  const std::lock_guard held(tracks_lock);
  std::erase_if(tracks, [&](const std::shared_ptr<Track>& track) {
    const std::lock_guard also_held(track->lock);
    all.insert(all.end(), track->records.begin(), track->records.end());
    std::vector<Record>().swap(track->records);
    return track.use_count() == 1;  // its thread has ended
  });
  return all;
}

inline void start() {
  stop();
  recording.store(true);
}

// Records its own lifetime. At other times it costs one load and a branch.
class Span {
 public:
  explicit Span(const char* name, int index = -1) {
    if (recording.load(std::memory_order_relaxed)) [[unlikely]] {
      record_ = {name, index, Clock::now(), {}};
    }
  }
  ~Span() {
    if (record_.name) [[unlikely]] {
      record_.end = Clock::now();
      add(record_);
    }
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;

 private:
  Record record_{};
};

}  // namespace hotset::trace
