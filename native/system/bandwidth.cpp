#include "system/bandwidth.hpp"

#include <cstring>

#include "ops/matrix.hpp"

namespace hotset {
namespace {

constexpr size_t kLine = 64;

// Sums a piece's cache lines. It reads one word of each, so that the rate depends on no instruction set.
template <int Cursors>
uint64_t read_piece(const uint8_t* piece) {
  constexpr size_t kRun = kReadPiece / Cursors, kAhead = 4096 / Cursors;
  uint64_t sum = 0;
  for (size_t offset = 0; offset < kRun; offset += kLine) {
    for (int cursor = 0; cursor < Cursors; ++cursor) {
      const uint8_t* line = piece + cursor * kRun + offset;
      if (offset + kAhead < kRun) __builtin_prefetch(line + kAhead, 0, Cursors == 4 ? 3 : 2);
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

uint64_t read_memory(Pool& pool, std::span<const uint8_t> memory, int cursors) {
  require(cursors == 1 || cursors == 4 || cursors == 8, "a thread follows 1, 4 or 8 cursors");
  const auto read = cursors == 1 ? read_piece<1> : cursors == 4 ? read_piece<4> : read_piece<8>;
  std::atomic<uint64_t> sum{0};
  pool.run(pieces(memory.size()), [&](int task, int) { sum += read(&memory[task * kReadPiece]); });
  return sum;
}

}  // namespace hotset
