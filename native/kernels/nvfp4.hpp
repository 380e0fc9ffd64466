// NVFP4. Every 16 weights have a float scale, so two that meet one block of activations share no integer sum, as those
// of quantised.hpp must. Each group's sum is exact, and groups are added in order.
#pragma once

#include "tiles.hpp"

namespace hotset {
namespace {

// Four scales in unsigned E4M3, then eight bytes of nibbles for each: byte i has weights i and i + 8.
using Nvfp4Layout = Layout<64, 36, 16, 24, 12>;

struct NVFP4 : Nvfp4Layout {
  static constexpr Book kBook = Book::kMXFP4;
  static constexpr int kVectors = kTileRows / kLanes;
  using Reader = TileReader<Nvfp4Layout>;
  using Block = ActivationBlock<32>;

  struct Group {
    Words codes[4];
    Floats scale;
  };

  // The book has twice the values, so the scale is half of what is stored. E4M3's NaN counts as 0.
  static HOTSET_INLINE Group unpack(Columns block, int index) {
    const Ints stored = unsigned_byte(block[0], index), size = stored & 0x7f;
    const Floats scale = size < 8 ? to_floats(size) * 0x1p-10f : Floats((size << 20) + (119 << 23));
    Group group{{}, stored == 0x7f ? Floats{} : scale};
    HOTSET_UNROLL
    for (int i = 0; i < 4; ++i) {
      group.codes[i] = look_up(levels_of<NVFP4>(), bits(block[1 + 2 * index + i % 2], i / 2 * 4, 4));
    }
    return group;
  }

  static HOTSET_INLINE Floats add_group(Floats sums, const Group& group, const Block& x, int half) {
    Ints partial = {};
    HOTSET_UNROLL
    for (int i = 0; i < 4; ++i) partial = dot_bytes(partial, group.codes[i], splat_word(x.codes + 16 * half + 4 * i));
    const Ints total = add_partial(Ints{} - kZero * x.sums16[half], partial, as_multiplier(Ints{} + 1));
    return multiply_add(to_floats(total), group.scale * x.scale, sums);
  }

  template <int Inputs>
  static void add_chunk(Reader::View view, int first, int blocks, const void* const* inputs,
                        Floats (*__restrict sums)[kVectors]) {
    for (int v = 0; v < kVectors; ++v) {
      for (int block = 0; block < blocks; ++block) {
        HOTSET_UNROLL
        for (int index = 0; index < 4; ++index) {
          const Group group = unpack(view.at(block, v * kLanes), index);
          HOTSET_UNROLL
          for (int input = 0; input < Inputs; ++input) {
            const Block& x = static_cast<const Block*>(inputs[input])[2 * (first + block) + index / 2];
            sums[input][v] = add_group(sums[input][v], group, x, index % 2);
          }
        }
      }
    }
  }

  static void multiply(const Product& product) {
    const Tile& tile = product.tile;
    Floats sums[kBatchRows][kVectors];
    __builtin_memset(sums, 0, product.count * sizeof sums[0]);
    Reader reader;
    Prefetcher prefetcher{product.next};
    for (int first = 0; first < tile.columns / kBlock; first += Reader::kChunkBlocks) {
      const int blocks = smaller(Reader::kChunkBlocks, tile.columns / kBlock - first);
      const auto view = reader.read(tile, first, blocks, prefetcher);
      for (int half = 0; half < (tile.interleaved ? 2 : 1) * blocks; ++half)
        prefetcher.advance<kTileRows / 2 * kBytes>();
      in_runs<smaller(kInputsAtOnce, 4)>(product.count, [&](auto run, int input) HOTSET_LAMBDA {
        add_chunk<run.value>(view, first, blocks, product.inputs + input, sums + input);
      });
    }
    for (int input = 0; input < product.count; ++input) {
      in_vectors(tile.rows, [&](int first, int count) HOTSET_LAMBDA {
        write_sums(product, input, first, count, sums[input][first / kLanes]);
      });
    }
  }

  static void read_row(const Tile& tile, int row, float scale, float* out) {
    Reader reader;
    Prefetcher prefetcher{tile.data};
    const int lane = row % kLanes;
    for (int block = 0; block < tile.columns / kBlock; ++block) {
      const Columns columns = reader.read(tile, block, 1, prefetcher).at(0, row - lane);
      for (int index = 0; index < 4; ++index) {
        const Group group = unpack(columns, index);
        for (int i = 0; i < 16; ++i) {
          *out++ = (uint8_t(group.codes[i / 4][lane] >> i % 4 * 8) - kZero) * group.scale[lane] * scale;
        }
      }
    }
  }

  static constexpr FormatKernels named(const char* name) {
    return {name, kBlock, kBytes, 32, kBook, multiply, read_row, Reader::interleave};
  }
};

}  // namespace
}  // namespace hotset
