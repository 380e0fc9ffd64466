// How fast the pool can read memory when it computes nothing.
#pragma once

#include <cstdint>
#include <span>

#include "system/pool.hpp"

namespace hotset {

// Writes to every page, each from the thread that is to read it. Untouched pages would all be one page of zeros.
void touch_memory(Pool& pool, std::span<uint8_t> memory);

// Fetches each cache line once, with every thread reading at `cursors` (1, 4 or 8) places at a time.
// Returns the sum of each line's first word. The size must be a multiple of kReadPiece.
uint64_t read_memory(Pool& pool, std::span<const uint8_t> memory, int cursors);

constexpr size_t kReadPiece = 512 << 10;

}  // namespace hotset
