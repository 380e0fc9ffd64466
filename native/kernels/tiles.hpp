// The interleaved layout of a tile, in which a vector load takes one word from each of kLanes rows.
//
// It has the same bytes as the tile's kTileRows rows: first every whole word, as [block][word][row], and then the one
// or two bytes of each block that fill no word, as [block][row]. Weights that only the CPU reads are interleaved once,
// in place. Others keep the file's layout, and are interleaved a chunk at a time on their way through the first cache.
#pragma once

#include "unpacking.hpp"

namespace hotset {
namespace {

template <int Bytes, bool OddFirst>
struct Interleaved {
  static constexpr int kWords = Bytes / 4, kOdd = Bytes % 4;
  static constexpr int kWordBytes = 4 * kTileRows * kWords, kOddBytes = kTileRows * kOdd;  // of a block of a tile

  Columns first;

  // Blocks `from` and up of the `blocks` in each row.
  Interleaved(const uint8_t* tile, int blocks, int from = 0)
      : first{tile + from * kWordBytes, tile + blocks * kWordBytes + from * kOddBytes} {}

  HOTSET_INLINE Columns at(int block, int row) const {
    return {first.words + block * kWordBytes + 4 * row, first.odd + block * kOddBytes + kOdd * row};
  }

  // Prefetches half as much as it reads.
  static __attribute__((noinline)) void write(const uint8_t* rows, size_t stride, int blocks, uint8_t* __restrict out,
                                              uint8_t* __restrict odd, Prefetcher prefetcher) {
    constexpr int kRuns = (kWords + 3) / 4;
    for (int block = 0; block < blocks; ++block, rows += Bytes, out += kWordBytes, odd += kOddBytes) {
      HOTSET_UNROLL
      for (int row = 0; kOdd && row < kTileRows; ++row) {
        __builtin_memcpy(odd + kOdd * row, rows + row * stride + (OddFirst ? 0 : Bytes - kOdd), kOdd);
      }
#pragma GCC unroll 2
      for (int run = 0; run < kWords; run += 4) {
        const int word = smaller(run, kWords - 4);  // the last run may overlap the one before
        prefetcher.advance<(kTileRows / 2 * Bytes + kRuns - 1) / kRuns>();
        HOTSET_UNROLL
        for (int row = 0; row < kTileRows; row += kLanes) {
          Words four[4];
          load_columns(rows + row * stride + (OddFirst ? kOdd : 0) + 4 * word, stride, four);
          HOTSET_UNROLL
          for (int i = 0; i < 4; ++i) store(out + 4 * (kTileRows * (word + i) + row), four[i]);
        }
      }
    }
  }
};

// Hands out a tile's blocks interleaved, however they are stored.
template <class Format>
class TileReader {
 public:
  using View = Interleaved<Format::kBytes, Format::kOddFirst>;
  static constexpr int kChunkBlocks = kChunk / Format::kBlock;

  // At most kChunkBlocks, unless the tile is interleaved. The view lasts until the next call. Interleaving
  // does half of the blocks' prefetching.
  HOTSET_INLINE View read(const Tile& tile, int first, int blocks, Prefetcher& prefetcher) {
    if (tile.interleaved) return {tile.data, tile.columns / Format::kBlock, first};
    const uint8_t* rows = tile.data + first * Format::kBytes;
    tile.rows == kTileRows ? stage(rows, tile.row_bytes, blocks, prefetcher) : pad(tile, rows, blocks);
    prefetcher.cursor += blocks * (kTileRows / 2 * Format::kBytes);
    return {staged_, blocks};
  }

  static void interleave(const uint8_t* rows, int columns, int first, int stop, uint8_t* out) {
    const int blocks = columns / Format::kBlock, from = first / Format::kBlock;
    uint8_t* odd = out + blocks * View::kWordBytes + from * View::kOddBytes;
    rows += from * Format::kBytes;
    View::write(rows, size_t(blocks) * Format::kBytes, stop / Format::kBlock - from, out + from * View::kWordBytes, odd,
                {rows});
  }

 private:
  HOTSET_INLINE void stage(const uint8_t* rows, size_t stride, int blocks, Prefetcher prefetcher) {
    View::write(rows, stride, blocks, staged_, staged_ + blocks * View::kWordBytes, prefetcher);
  }

  __attribute__((noinline, cold)) void pad(const Tile& tile, const uint8_t* rows, int blocks) {
    uint8_t padded[kTileRows][kChunkBlocks * Format::kBytes] = {};
    for (int i = 0; i < tile.rows; ++i) __builtin_memcpy(padded[i], rows + i * tile.row_bytes, blocks * Format::kBytes);
    stage(padded[0], sizeof padded[0], blocks, {staged_});
  }

  alignas(kLineBytes) uint8_t staged_[kTileRows * kChunkBlocks * Format::kBytes];
};

}  // namespace
}  // namespace hotset
