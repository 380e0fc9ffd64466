// What an instruction set provides: a table of single-threaded kernels.
//
// Every kernel gives a value the same bits whatever else is in the call, so callers may cut work as they like.
// This header is compiled with each instruction set's flags, so it holds no function bodies.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hotset {

constexpr int kTileRows = 16;    // weight rows that are multiplied together
constexpr int kBatchRows = 64;   // the most activation rows in one Product
constexpr int kPageTokens = 32;  // as PAGE_TOKENS in plan/ops.py
constexpr int kSpanPages = 8;    // attention is cut at multiples of this, and nowhere else
constexpr int kSpanTokens = kSpanPages * kPageTokens;
constexpr int kSpanQueries = 32;  // the most queries in one Span
constexpr int kWidestVector = 16;

// `Size` activations as scale * codes, with codes in -127..127.
template <int Size>
struct ActivationBlock {
  int8_t codes[Size];
  float scale;
  int16_t sums32[Size / 32];  // of each 32 codes, to take the weights' offsets back out
  int16_t sums16[Size / 16];
};

// One tile of weights: out[i][j] = (or +=) scale * dot(inputs[i], weight row j)
struct Product {
  const uint8_t* next;        // the tile that this thread reads next, to prefetch
  const void* const* inputs;  // floats if the format's block is 1, or else ActivationBlocks of that size
  int count;                  // of inputs: 1 to kBatchRows
  float* out;
  size_t out_stride;
  float scale = 1;
  bool accumulate = false;

  const uint8_t* weights = nullptr;
  size_t row_bytes = 0;
  int rows = 0, columns = 0;  // 1 to kTileRows rows
};

struct FormatKernels {
  const char* name;
  int block, block_bytes;
  void (*multiply)(const Product&);
  void (*read_row)(const uint8_t* row, int columns, float scale, float* out);
};

// Attention of some queries over one span of one KV head.
struct Span {
  const float* const* queries;
  const int* visible;  // how many of the span's positions each query sees: at least 1, ascending
  int count;
  // Each is f16 keys [width][kPageTokens], then values [kPageTokens][width], then a vector of readable bytes.
  const uint16_t* const* pages;
  int width;
  float scale;
  float* out;         // [count][out_stride]: the top score, the sum of exp(score - top), the values weighed by those
  size_t out_stride;  // at least 2 + width rounded up to kWidestVector
};

struct Kernels {
  const FormatKernels* formats;
  int format_count;

  void (*quantise32)(const float* x, int size, void* blocks);
  void (*quantise256)(const float* x, int size, void* blocks);
  void (*norm)(const float* x, const float* weight, float eps, int size, float* out);
  void (*swiglu)(const float* gate, const float* up, int size, float* out);
  void (*add_scaled)(const float* x, float scale, int size, float* target);
  void (*to_halves)(const float* x, int size, uint16_t* out);  // clamped to f16's range
  void (*attend)(const Span&);

  // These three pass over NaNs.
  float (*maximum)(const float* x, int size);
  int (*find)(const float* x, int from, int size, float floor);                         // the first x >= floor, or size
  double (*mass)(const float* x, int size, float floor, float top, float temperature);  // of the x >= floor
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvxVnniKernels, kAvx512VnniKernels;

}  // namespace hotset
