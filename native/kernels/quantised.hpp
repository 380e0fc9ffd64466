// Products of quantised weights (formats.hpp) and int8 activations.
//
// A lane is a weight row, so a block comes to one exact integer with no sum across lanes, and `add_block` is the only
// float arithmetic. One input takes the codes straight from registers; several share a tile that is unpacked into
// memory. Both reach the same integers, and so the same bits.
#pragma once

#include "formats.hpp"

namespace hotset {
namespace {

template <class Format>
struct Quantised {
  using Block = ActivationBlock<Format::kBlock>;
  static constexpr int kGroups = Format::kBlock / Format::kGroup;
  static constexpr int kSteps = Format::kGroup / 4;
  static constexpr int kVectors = kTileRows / kLanes;
  static constexpr int kChunkBlocks = 256 / Format::kBlock;  // unpacked at a time
  static constexpr int kGroupBytes = (kLanes * Format::kBytes + kGroups - 1) / kGroups;

  // Codes so large that one dot_bytes could pass the limit are taken as two planes of nibbles.
  static constexpr int kPlanes = 2 * 127 * Format::kMaxCode > kPartialLimit ? 2 : 1;
  static constexpr int kRun = smaller(kSteps, kPartialLimit / (2 * 127 * (kPlanes == 2 ? 15 : Format::kMaxCode)));
  static_assert(kSteps % kRun == 0);

  struct Group {
    Words codes[kPlanes][kSteps];
    Words multipliers[kPlanes];

    HOTSET_INLINE void set(const Words* from, Ints scale) {
      HOTSET_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane) {
        HOTSET_UNROLL
        for (int i = 0; i < kSteps; ++i) codes[plane][i] = kPlanes == 1 ? from[i] : bits(from[i], 4 * plane, 4);
        if (kGroups > 1) multipliers[plane] = as_multiplier(scale << 4 * plane);
      }
    }

    HOTSET_INLINE Words multiplier(int plane) const {
      return kGroups > 1 ? multipliers[plane] : as_multiplier(Ints{} + (1 << 4 * plane));
    }
  };

  struct Header {
    Factors factors;
    Words offsets[(kGroups + 1) / 2];  // an int16 for each group, which multiplies the sum of its activations

    // A group of even index comes before its neighbour.
    HOTSET_INLINE void set(int group, Ints scale, Ints minimum) {
      if (kGroups == 1) return;
      const auto offset = Words(Format::kZero ? scale * Format::kZero : minimum);
      offsets[group / 2] = group % 2 ? offsets[group / 2] | offset << 16 : offset & 0xffff;
    }
  };

  struct Unpacked {
    Group groups[kGroups][kVectors];
    Header headers[kVectors];
  };

  template <int Vectors, int Inputs>
  static HOTSET_INLINE void add_group(Ints (&totals)[Inputs][Vectors], const Group* groups, const Block* const* x,
                                      int index, int group) {
    HOTSET_UNROLL
    for (int run = 0; run < kPlanes * kSteps; run += kRun) {
      const int plane = run / kSteps;
      Ints partials[Inputs][Vectors] = {};
      HOTSET_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const int step = run % kSteps + i;
        HOTSET_UNROLL
        for (int input = 0; input < Inputs; ++input) {
          const Words four = splat_word(x[input][index].codes + group * Format::kGroup + 4 * step);
          HOTSET_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            partials[input][v] = dot_bytes(partials[input][v], groups[v].codes[plane][step], four);
          }
        }
      }
      HOTSET_UNROLL
      for (int i = 0; i < Inputs * Vectors; ++i) {
        const int input = i / Vectors, v = i % Vectors;
        totals[input][v] = add_partial(totals[input][v], partials[input][v], groups[v].multiplier(plane));
      }
    }
  }

  static HOTSET_INLINE Floats add_block(Floats sums, Ints total, const Header& header, const Block& x) {
    const int16_t* group_sums = Format::kGroup == 32 ? x.sums32 : x.sums16;
    Ints offset = {};
    HOTSET_UNROLL
    for (int group = 0; group < kGroups; group += 2) {
      const Words offsets = kGroups > 1 ? header.offsets[group / 2] : Words{} + Format::kZero;
      offset += dot_pairs(offsets, splat_word(group_sums + group));
    }
    if (Format::kZero) return multiply_add(to_floats(total - offset), header.factors.scale * x.scale, sums);
    const Floats minimums = to_floats(offset) * header.factors.minimum;
    return multiply_add(multiply_add(to_floats(total), header.factors.scale, -minimums), splat(x.scale), sums);
  }

  // A whole tile by one input.
  static void multiply_one(const Product& product) {
    const auto* x = static_cast<const Block*>(product.inputs[0]);
    const int blocks = product.columns / Format::kBlock;
    Prefetcher prefetcher{product.next};
    for (int row = 0; row < kTileRows; row += kLanes) {
      Rows rows{product.weights + row * product.row_bytes, product.row_bytes};
      Floats sums = {};
      for (int index = 0; index < blocks; ++index, rows.first += Format::kBytes) {
        Ints total[1][1] = {};
        Header header;
        header.factors = Format::unpack(rows, [&](int g, const Words* codes, Ints scale, Ints minimum) HOTSET_LAMBDA {
          prefetcher.advance<kGroupBytes>();
          Group group;
          group.set(codes, scale);
          header.set(g, scale, minimum);
          add_group(total, &group, &x, index, g);
        });
        sums = add_block(sums, total[0][0], header, x[index]);
      }
      write_sums(product, 0, row, kLanes, sums);
    }
  }

  static __attribute__((noinline)) void unpack_chunk(Rows tile, int blocks, Unpacked* chunk, Prefetcher& ahead) {
    Prefetcher prefetcher = ahead;
    for (int v = 0; v < kVectors; ++v) {
      Rows rows{tile.first + v * kLanes * tile.stride, tile.stride};
      for (Unpacked* out = chunk; out < chunk + blocks; ++out, rows.first += Format::kBytes) {
        Header& header = out->headers[v];
        header.factors = Format::unpack(rows, [&](int g, const Words* codes, Ints scale, Ints minimum) HOTSET_LAMBDA {
          prefetcher.advance<kGroupBytes>();
          out->groups[g][v].set(codes, scale);
          header.set(g, scale, minimum);
        });
      }
    }
    ahead = prefetcher;
  }

  template <int Inputs>
  static __attribute__((noinline)) void add_chunk(const Unpacked* chunk, int first, int blocks,
                                                  const void* const* inputs, Floats (*__restrict sums)[kVectors]) {
    const Block* x[Inputs];
    HOTSET_UNROLL
    for (int input = 0; input < Inputs; ++input) x[input] = static_cast<const Block*>(inputs[input]) + first;
    for (int index = 0; index < blocks; ++index) {
      Ints totals[Inputs][kVectors] = {};
#pragma GCC unroll 1
      for (int group = 0; group < kGroups; ++group) add_group(totals, chunk[index].groups[group], x, index, group);
      HOTSET_UNROLL
      for (int i = 0; i < Inputs * kVectors; ++i) {
        const int input = i / kVectors, v = i % kVectors;
        sums[input][v] = add_block(sums[input][v], totals[input][v], chunk[index].headers[v], x[input][index]);
      }
    }
  }

  static void multiply_many(const Product& product) {
    const int height = product.rows;
    Floats sums[kBatchRows][kVectors];
    __builtin_memset(sums, 0, product.count * sizeof sums[0]);
    Unpacked chunk[kChunkBlocks];
    uint8_t padded[kTileRows][kChunkBlocks * Format::kBytes];
    if (height < kTileRows) __builtin_memset(padded, 0, sizeof padded);
    Prefetcher prefetcher{product.next};
    for (int first = 0; first < product.columns / Format::kBlock; first += kChunkBlocks) {
      const int blocks = smaller(kChunkBlocks, product.columns / Format::kBlock - first);
      Rows rows{product.weights + first * Format::kBytes, product.row_bytes};
      if (height < kTileRows) {
        for (int i = 0; i < height; ++i) {
          __builtin_memcpy(padded[i], rows.first + i * rows.stride, blocks * Format::kBytes);
        }
        rows = {padded[0], sizeof padded[0]};
      }
      unpack_chunk(rows, blocks, chunk, prefetcher);
      in_runs<kInputsAtOnce>(product.count, [&](auto run, int input) HOTSET_LAMBDA {
        add_chunk<run.value>(chunk, first, blocks, product.inputs + input, sums + input);
      });
    }
    for (int input = 0; input < product.count; ++input) {
      in_vectors(height, [&](int first, int count)
                             HOTSET_LAMBDA { write_sums(product, input, first, count, sums[input][first / kLanes]); });
    }
  }

  static void multiply(const Product& product) {
    product.count == 1 && product.rows == kTileRows ? multiply_one(product) : multiply_many(product);
  }

  static void read_row(const uint8_t* row, int columns, float scale, float* out) {
    for (int first = 0; first < columns; first += Format::kBlock, row += Format::kBytes) {
      uint8_t codes[kGroups][Format::kGroup];
      int scales[kGroups], minimums[kGroups];
      const Factors factors = Format::unpack({row, 0}, [&](int g, const Words* from, Ints s, Ints m) HOTSET_LAMBDA {
        for (int step = 0; step < kSteps; ++step) store(codes[g] + 4 * step, from[step][0]);
        scales[g] = s[0];
        minimums[g] = m[0];
      });
      for (int g = 0; g < kGroups; ++g) {
        const float step = factors.scale[0] * scales[g], minimum = factors.minimum[0] * minimums[g];
        for (const uint8_t code : codes[g]) *out++ = (step * (code - Format::kZero) - minimum) * scale;
      }
    }
  }

  static constexpr FormatKernels named(const char* name) {
    return {name, Format::kBlock, Format::kBytes, multiply, read_row};
  }
};

template <int Size>
void quantise(const float* x, int size, void* blocks) {
  auto* block = static_cast<ActivationBlock<Size>*>(blocks);
  for (const float* end = x + size; x < end; x += Size, ++block) {
    Ints magnitudes = {};  // as integers, among which a NaN is the largest, and so reaches the scale
    HOTSET_UNROLL
    for (int i = 0; i < Size; i += kLanes) {
      const auto magnitude = Ints(absolute(load<Floats>(x + i)));
      magnitudes = magnitude > magnitudes ? magnitude : magnitudes;
    }
    const int top = fold<int32_t, kLanes>(magnitudes, [](auto a, auto b) HOTSET_LAMBDA { return a > b ? a : b; });
    const auto largest = load<float>(&top);
    const float inverse = largest > 1e-30f ? 127 / largest : 0;
    block->scale = largest / 127;
    for (int group = 0; group < Size / 16; ++group) {
      Ints sums = {};
      HOTSET_UNROLL
      for (int i = 0; i < 16; i += kLanes) {
        const Floats shifted = multiply_add(load<Floats>(x + 16 * group + i), splat(inverse), splat(kRounder));
        const Ints codes = Ints(Words(shifted) << 24) >> 24;
        store_bytes(block->codes + 16 * group + i, codes);
        sums += codes;
      }
      block->sums16[group] = int16_t(sum_lanes(sums));
    }
    for (int i = 0; i < Size / 32; ++i) block->sums32[i] = int16_t(block->sums16[2 * i] + block->sums16[2 * i + 1]);
  }
}

}  // namespace
}  // namespace hotset
