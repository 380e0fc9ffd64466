// Products of quantised weights and int8 activations: the matmul that every format's unpack function goes under.
// One input (GEMV) takes the codes straight from registers; several (GEMM) share a chunk unpacked into memory.
#pragma once

#include "block_sums.hpp"
#include "grids.hpp"

namespace hotset {
namespace {

template <class Format>
struct Quantised {
  static constexpr int kSize = Format::kBlock == 256 ? 256 : 32;  // of a block of activations
  static constexpr int kParts = Format::kBlock / kSize;           // of those in a block of weights
  static constexpr int kHalves = 32 / Format::kGroup;             // groups in a piece
  static constexpr int kPieceBytes = kTileRows * Format::kBytes * 32 / Format::kBlock;  // of a tile
  static constexpr int kPace = kPieceBytes / 2 / kLineBytes / kHalves * kHalves;        // see BlockSums::multiply

  // Codes so large that one dot_bytes could pass the limit are taken as two planes of nibbles.
  static constexpr int kPlanes = 2 * 127 * Format::kMaxCode > kPartialLimit ? 2 : 1;
  static constexpr int kMostRun = kPartialLimit / (2 * 127 * (kPlanes == 2 ? 15 : Format::kMaxCode));
  static constexpr int kRun = smaller(Format::kGroup / 4, 1 << (31 - __builtin_clz(kMostRun)));

  using Sums = BlockSums<kSize, Format::kGroup, Format::kMinimums, kPlanes, kRun>;
  using Reader = TileReader<Format>;
  using Header = typename Sums::Header;
  static constexpr int kVectors = Sums::kVectors;

  // Unpacks the weights that meet one block of activations: sets the header, and calls emit(group, codes, scale).
  // With the tile's reader, it prefetches Ahead bytes for every piece of the tile.
  template <int Ahead, class Emit>
  static HOTSET_INLINE void unpack(Columns block, int part, Header& header, Prefetcher& prefetcher, bool interleaved,
                                   Emit emit) {
    const auto pieces = [&](const auto& source, int first, auto count) HOTSET_LAMBDA {
      Words offsets[2 * kHalves] = {};
      HOTSET_UNROLL
      for (int i = 0; i < count.value; ++i) {
        constexpr int kStaged = kPieceBytes / 2;
        prefetcher.advance<(Ahead - kStaged + kVectors - 1) / kVectors>();
        if (interleaved) prefetcher.advance<kStaged / kVectors>();
        Piece piece;
        Format::unpack(source, part + first + i, piece);
        HOTSET_UNROLL
        for (int half = 0; half < kHalves; ++half) {
          emit((first + i) * kHalves + half, piece.codes + 4 * half, piece.scales[half]);
          offsets[i * kHalves + half] = Words(Format::kMinimums ? piece.minimums[half] : piece.scales[half]);
        }
      }
      HOTSET_UNROLL
      for (int pair = 0; pair < kHalves; ++pair) {
        using Shorts = Vector<uint16_t, 2 * kLanes>;
        const auto both = Shorts((offsets[2 * pair] & 0xffff) | offsets[2 * pair + 1] << 16);
        header.offsets[first / 2 * kHalves + pair] = Words(both * uint16_t(Format::kMinimums ? 1 : -Format::kZero));
      }
    };
    if constexpr (kSize == 32) {
      pieces(block, 0, Constant<1>{});
    } else if constexpr (requires { Format::kEntries; }) {  // a grid is too long to unroll
      const GridBlock<Format> grid(block);
#pragma GCC unroll 1
      for (unsigned pair = 0; pair < 4; ++pair) pieces(grid, 2 * pair, Constant<2>{});
    } else {
      HOTSET_UNROLL
      for (int pair = 0; pair < 4; ++pair) pieces(block, 2 * pair, Constant<2>{});
    }
    header.factors = Format::factors(block);
  }

  static void multiply_one(const Product& product) {
    const Tile& tile = product.tile;
    const auto* x = static_cast<const typename Sums::Block*>(product.inputs[0]);
    const int all = tile.columns / Format::kBlock, step = tile.interleaved ? all : Reader::kChunkBlocks;
    Reader reader;
    Prefetcher prefetcher{product.next};
    Floats sums[kVectors] = {};
    for (int first = 0; first < all; first += step) {
      const int blocks = smaller(step, all - first);
      const auto view = reader.read(tile, first, blocks, prefetcher);
#pragma GCC unroll 1
      for (int v = 0; v < kVectors; ++v) {
        Floats sum = sums[v];
        for (int index = 0; index < blocks * kParts; ++index) {
          Ints total[1][1] = {};
          Header header;
          unpack<kPieceBytes>(view.at(index / kParts, v * kLanes), index % kParts, header, prefetcher, tile.interleaved,
                              [&](int g, const Words* codes, Ints scale) HOTSET_LAMBDA {
                                typename Sums::Group group;
                                group.set(codes, scale);
                                Sums::add_group(total, &group, &x, index, g);
                              });
          sum = Sums::add_block(sum, total[0][0], header, x[index]);
        }
        sums[v] = sum;
      }
      x += blocks * kParts;
    }
    in_vectors(tile.rows,
               [&](int row, int count) HOTSET_LAMBDA { write_sums(product, 0, row, count, sums[row / kLanes]); });
  }

  static void unpack_chunk(const Tile& tile, int first, int columns, typename Sums::Unpacked* __restrict chunk,
                           Prefetcher& ahead) {
    Reader reader;
    Prefetcher prefetcher = ahead;
    const auto view = reader.read(tile, first / Format::kBlock, columns / Format::kBlock, prefetcher);
#pragma GCC unroll 1
    for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 1
      for (int index = 0; index < (kSize == kChunk ? 1 : columns / kSize); ++index) {
        unpack<kPieceBytes - kPace * kLineBytes>(
            view.at(index / kParts, v * kLanes), index % kParts, chunk[index].headers[v], prefetcher, tile.interleaved,
            [&](int g, const Words* codes, Ints scale) HOTSET_LAMBDA { chunk[index].groups[g][v].set(codes, scale); });
      }
    }
    ahead = prefetcher;
  }

  static void multiply(const Product& product) {
    product.count == 1 ? multiply_one(product) : Sums::multiply(product, unpack_chunk, kPace);
  }

  static void read_row(const Tile& tile, int row, float scale, float* out) {
    Sums::read_row(tile, row, scale, out, unpack_chunk);
  }

  static constexpr FormatKernels named(const char* name) {
    return {name, Format::kBlock, Format::kBytes, kSize, Format::kBook, multiply, read_row, Reader::interleave};
  }
};

}  // namespace
}  // namespace hotset
