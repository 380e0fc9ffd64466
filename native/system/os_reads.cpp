#include "system/os_reads.hpp"

#include <fcntl.h>
#include <linux/aio_abi.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace hotset::os {
namespace {

constexpr size_t kReadAhead = 128 << 10;  // the kernel may ignore the rest of longer advice

int64_t read_fully(int descriptor, const Reads::Read& read) {
  size_t done = 0;
  while (done < read.size && done % kReadAlignment == 0) {  // a ragged end is the file's
    const ssize_t count = pread(descriptor, read.target + done, read.size - done, read.offset + done);
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return -errno;
    done += std::max<ssize_t>(count, 0);
  }
  return done;
}

}  // namespace

File::File(std::string path, bool direct)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category());
  struct stat status{};
  fstat(descriptor_, &status);
  stamp_ = {status.st_dev, status.st_ino, status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
  posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM);
  if (direct && fcntl(descriptor_, F_SETFL, O_DIRECT) == 0) {
    // Some file systems take the flag and refuse the reads.
    alignas(kReadAlignment) uint8_t trial[kReadAlignment];
    direct_ = pread(descriptor_, trial, sizeof trial, 0) >= 0;
    if (!direct_) fcntl(descriptor_, F_SETFL, 0);
  }
}

File::~File() { close(descriptor_); }

File::Fate File::fate() const {
  struct stat status{};
  if (stat(path_.c_str(), &status) != 0) return Fate::kGone;
  const Stamp now{status.st_dev, status.st_ino, status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
  return now == stamp_ ? Fate::kSame : Fate::kChanged;
}

// Linux's older asynchronous interface, because containers commonly forbid io_uring.
Reads::Reads(int depth) : depth_(depth) {
  if (syscall(SYS_io_setup, depth, &context_) != 0) context_ = 0;
}

Reads::~Reads() {
  if (context_) syscall(SYS_io_destroy, context_);
}

void Reads::start(const Read& read) {
  const int descriptor = read.file->descriptor_;
  if (read.file->direct()) {
    iocb request{}, *requests = &request;
    request.aio_data = read.tag;
    request.aio_lio_opcode = IOCB_CMD_PREAD;
    request.aio_fildes = descriptor;
    request.aio_buf = reinterpret_cast<uintptr_t>(read.target);
    request.aio_nbytes = read.size;
    request.aio_offset = read.offset;
    if (syscall(SYS_io_submit, context_, 1L, &requests) == 1) {
      ++submitted_;
      return;
    }
  } else {
    for (size_t done = 0; done < read.size; done += kReadAhead) {
      posix_fadvise(descriptor, read.offset + done, std::min(kReadAhead, read.size - done), POSIX_FADV_WILLNEED);
    }
  }
  deferred_.push_back(read);
}

std::vector<Reads::Ended> Reads::collect(std::chrono::nanoseconds patience) {
  std::vector<Ended> ended;
  if (patience.count() > 0 && !deferred_.empty()) {
    const Read read = deferred_.front();
    deferred_.pop_front();
    ended.push_back({read.tag, read_fully(read.file->descriptor_, read)});
    posix_fadvise(read.file->descriptor_, read.offset, read.size, POSIX_FADV_DONTNEED);
    patience = {};
  }
  if (submitted_ == 0) return ended;
  std::vector<io_event> events(depth_);
  timespec limit{patience.count() / 1'000'000'000, patience.count() % 1'000'000'000};
  const long count =
      syscall(SYS_io_getevents, context_, long{patience.count() > 0}, long{depth_}, events.data(), &limit);
  for (long i = 0; i < count; ++i, --submitted_) ended.push_back({events[i].data, events[i].res});
  return ended;
}

}  // namespace hotset::os
