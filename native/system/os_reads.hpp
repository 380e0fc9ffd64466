// The operating system's part in reading experts: files, and many reads at once with no threads.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

namespace hotset::os {

// Offsets, sizes and addresses of reads are multiples of this, which every device's sector divides.
constexpr size_t kReadAlignment = 4096;

class File {
 public:
  // Reads bypass the page cache if `direct` and the file system allows. Throws std::system_error.
  File(std::string path, bool direct);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  enum class Fate { kSame, kChanged, kGone };
  // What has become of the file at `path` since it was opened.
  Fate fate() const;

  const std::string& path() const { return path_; }
  bool direct() const { return direct_; }

 private:
  friend class Reads;

  struct Stamp {
    uint64_t device, inode;
    int64_t size, seconds, nanoseconds;
    bool operator==(const Stamp&) const = default;
  };

  const std::string path_;
  int descriptor_;
  bool direct_ = false;
  Stamp stamp_{};
};

// Direct reads go to the device as they are started, and need no core until they end, so a spinning pool cannot delay
// them. Others are announced to the kernel's read-ahead, copied when the caller waits, and dropped from the page cache.
class Reads {
 public:
  struct Read {
    const File* file;
    uint64_t offset;
    size_t size;
    uint8_t* target;
    uint64_t tag;
  };

  struct Ended {
    uint64_t tag;
    int64_t bytes;  // or minus the error's number
  };

  // `depth` is the most reads that are ever under way.
  explicit Reads(int depth);
  ~Reads();  // waits for the device to let go of every target
  Reads(const Reads&) = delete;
  Reads& operator=(const Reads&) = delete;

  // Whether direct reads would overlap. If not, open files without `direct`.
  bool overlapping() const { return context_ != 0; }

  void start(const Read& read);

  // The reads that have ended since the last call. If there is none, waits for one, for `patience` at most.
  std::vector<Ended> collect(std::chrono::nanoseconds patience);

 private:
  const int depth_;
  unsigned long context_ = 0;
  int submitted_ = 0;
  std::deque<Read> deferred_;
};

}  // namespace hotset::os
