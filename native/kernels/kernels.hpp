// What an instruction set provides: a table of single-threaded kernels.
//
// Every kernel gives a value the same bits whatever else is in the call, so callers may cut work as they like.
// This header is compiled with each instruction set's flags, so it holds no function bodies.
#pragma once

#include <cstddef>
#include <cstdint>

#include "../plan.h"

namespace hotset {

constexpr int kTileRows = 16;   // weight rows that are multiplied together
constexpr int kChunk = 256;     // weights of a row that are interleaved, or unpacked, at a time
constexpr int kBatchRows = 64;  // the most activation rows in one Product
constexpr int kSpanPages = 8;   // attention is cut at multiples of this, and nowhere else
constexpr int kSpanTokens = kSpanPages * kPageTokens;
constexpr int kSpanQueries = 32;  // the most queries in one Span
constexpr int kWidestVector = 16;

// `Size` activations as scale * step * codes, with codes in -127..127. Each 32 have a step of their own, from 1 to
// kWidest, so that an outlier coarsens only its neighbours and yet the whole block comes to one integer.
template <int Size>
struct ActivationBlock {
  static constexpr int kWidest = Size > 32 ? 8 : 1;  // the most with which every format's sum fits an int32
  int8_t codes[Size];
  float scale;
  int16_t sums32[Size / 32];  // of each 32 step * codes, to take the weights' offsets back out
  int16_t sums16[Size / 16];
  // Step, step and 1. Two of them multiply the halves of a multiplier, whose upper one is a copy of the lower or else
  // only its sign. So every instruction set can take the blocks of every other.
  int16_t steps[Size / 32][3];
};

// The codebooks. Those of the grids, whose entries are four or eight weights, come last.
enum class Book { kNone, kIQ4, kMXFP4, kIQ1, kIQ2_XXS, kIQ2_XS, kIQ2_S, kIQ3_XXS, kIQ3_S, kCount, kFirstGrid = kIQ1 };

// A grid's entry is held as a number for each weight, in two forms. With a sign as its bit 3, a number picks a level.
struct Codebook {
  alignas(64) uint8_t planes[2][2048];  // two nibbles each: nibble i has number i, and of eight, number i + 4 above it
  int8_t pairs[2][64];                  // by such a nibble of two numbers, with their signs above it: the level of each
  uint32_t nibbles[2048];               // number i in byte i % 4, and in its upper half from the fifth on
  int8_t levels[16];
  int8_t by_rank[16];  // the levels again, as expanded_formats.hpp numbers them
  bool loaded;
};

extern Codebook codebooks[int(Book::kCount)];

// Weight rows that lie end to end, or a whole tile of them that is interleaved (see tiles.hpp).
struct Tile {
  const uint8_t* data = nullptr;
  size_t row_bytes = 0;
  int rows = 0, columns = 0;  // 1 to kTileRows rows
  bool interleaved = false;
};

// A GEMV or GEMM over one tile of weights: out[i][j] = (or +=) scale * dot(inputs[i], weight row j)
struct Product {
  const uint8_t* next;        // the tile that this thread reads next, to prefetch
  const void* const* inputs;  // floats if the format's activation_block is 1, or else ActivationBlocks of that size
  int count;                  // of inputs: 1 to kBatchRows
  float* out;
  size_t out_stride;
  float scale = 1;
  bool accumulate = false;
  Tile tile = {};
};

struct FormatKernels {
  const char* name;
  int block, block_bytes, activation_block;
  Book book;
  void (*multiply)(const Product&);
  void (*read_row)(const Tile&, int row, float scale, float* out);
  // Writes columns `first` to `stop` of a whole tile's rows to their part of `out`. Null for floats.
  void (*interleave)(const uint8_t* rows, int columns, int first, int stop, uint8_t* out);
  // Only for an expanded format, which is interleaved from the start: makes a tile of it from a whole one of its
  // source.
  void (*expand)(const Tile&, uint8_t* out) = nullptr;
};

// What one query adds to its scaled score of the span's position i: the sum over j of weights[j] * profiles[j][i].
struct Bias {
  const float* weights;   // [count], or null for no bias
  const float* profiles;  // [count][stride]; whole vectors are read
  int count, stride;
};

// Attention of some queries over one span of one KV head: a partial result of the online softmax.
struct Span {
  const float* const* queries;
  // Each query sees the span's positions from `hidden` up to `visible`, which is at least one. Both ascend.
  const int *hidden, *visible;
  int count;
  // Each is f16 keys [width][kPageTokens], then values [kPageTokens][width], then a vector of readable bytes.
  // Those that no query sees are not read.
  const uint16_t* const* pages;
  int width;
  // If not 0, a page has only keys [kPageTokens][width], of whole vectors. A key's first so many are its value.
  int latent_width;
  float scale;
  float* out;         // [count][out_stride]: the top score, the sum of exp(score - top), the values weighed by those
  size_t out_stride;  // at least 2 + width rounded up to kWidestVector
  const Bias* biases = nullptr;  // by query
};

struct Taps {
  const float* const* rows;
  const float* weights;  // [count][stride]
  size_t stride;
  int count;
  bool silu = true;
  float scale = 1;
  const float* added = nullptr;  // [count], the last tap's first: what each column adds to its weights
};

// One head's S = decay * S; S += outer(key, strength * (value - key S)); out = query S.
struct DeltaStep {
  const float* from;  // S, in a layout of the kernel's own
  float* to;          // may be `from`
  int width;          // a multiple of kWidestVector
  const float *query, *key, *value;
  float decay, strength;
  float* out;
  const float* decays;  // null, or one for each row of S in place of `decay`
};

struct Kernels {
  const FormatKernels* formats;
  int format_count;

  void (*quantise32)(const float* x, int size, void* blocks);
  void (*quantise256)(const float* x, int size, void* blocks);
  void (*norm)(const float* x, const float* weight, float eps, int size, float* out);  // RMSNorm
  void (*swiglu)(const float* gate, const float* up, int size, float* out);
  void (*add_scaled)(const float* x, float scale, int size, float* target);
  void (*to_halves)(const float* x, int size, uint16_t* out);  // clamped to f16's range
  void (*attend)(const Span&);
  void (*gate)(const float* gates, const float* x, int size, float* out);  // sigmoid(gates) * x
  void (*clamped_swiglu)(const float* gate, const float* up, float limit, float slope, int size, float* out);
  float (*dot)(const float* x, const float* y, int size);
  void (*situ)(const float* gate, const float* up, float limit, float slope, int size, float* out);
  void (*blend)(const float* pair, const float* gates, int size, float* out);  // as ops::Blend, for one part
  void (*convolve)(const Taps&, int size, bool accumulate, float* out);
  void (*delta_step)(const DeltaStep&);
  void (*exponentials)(const float* x, int size, float* out);  // of x <= 0; 0 below -60

  // One head's page of int8, as ops::KvCacheSpec describes it, to the f16 of a Span.
  void (*expand_page)(const uint8_t* page, int width, uint16_t* out);
  void (*expand_rows)(const uint8_t* rows, int width, uint16_t* out);  // its values alone, or its latent keys
  // These two take f16 [count][width], where the width is a multiple of kWidestVector.
  void (*mean_of_halves)(const uint16_t* rows, int count, int width, float* out);
  // out[key] = the sum over heads of weight * relu(dot(query, key)), or 0 for NaN. Null weights are 1.
  void (*score_keys)(const float* queries, const float* weights, int heads, const uint16_t* keys, int count, int width,
                     float* out);

  // These three pass over NaNs.
  float (*maximum)(const float* x, int size);
  int (*find)(const float* x, int from, int size, float floor);                         // the first x >= floor, or size
  double (*mass)(const float* x, int size, float floor, float top, float temperature);  // of the x >= floor
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvxVnniKernels, kAvx512VnniKernels, kNeonKernels;

}  // namespace hotset
