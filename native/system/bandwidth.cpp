#include "system/bandwidth.hpp"

#include <cstring>

#include "ops/matrix.hpp"

namespace hotset {
namespace {

constexpr size_t kLine = 64;

// One word a line, so that the rate depends on no instruction set.
template <int Streams>
uint64_t read_piece(const uint8_t* piece) {
  constexpr size_t kRun = kReadPiece / Streams, kAhead = 4096 / Streams;
  uint64_t sum = 0;
  for (size_t at = 0; at < kRun; at += kLine) {
    for (int stream = 0; stream < Streams; ++stream) {
      const uint8_t* line = piece + stream * kRun + at;
      if (at + kAhead < kRun) __builtin_prefetch(line + kAhead, 0, Streams == 4 ? 3 : 2);
      uint64_t word;
      std::memcpy(&word, line, sizeof word);
      sum += word;
    }
  }
  return sum;
}

int pieces(size_t size) {
  require(size % kReadPiece == 0, "the memory is not a whole number of pieces");
  return static_cast<int>(size / kReadPiece);
}

}  // namespace

void touch_memory(Pool& pool, std::span<uint8_t> memory) {
  pool.run(pieces(memory.size()), [&](int task, int) { std::memset(&memory[task * kReadPiece], 1, kReadPiece); });
}

uint64_t read_memory(Pool& pool, std::span<const uint8_t> memory, int streams) {
  require(streams == 1 || streams == 4 || streams == 8, "a thread follows 1, 4 or 8 streams");
  const auto read = streams == 1 ? read_piece<1> : streams == 4 ? read_piece<4> : read_piece<8>;
  std::atomic<uint64_t> sum{0};
  pool.run(pieces(memory.size()), [&](int task, int) { sum += read(&memory[task * kReadPiece]); });
  return sum;
}

}  // namespace hotset
