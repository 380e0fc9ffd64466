// Attention over one span. Keys are stored with positions innermost, so in both of its products a lane is one sum,
// taken in order, and queries share each load without changing each other's bits.
#pragma once

#include "elementwise.hpp"

namespace hotset {
namespace {

// out[q][column] = (or +=) the sum over i < depth of left[q][i] * right[i][column], for whole vectors of columns.
struct HalfProduct {
  const float* const* left;
  int left_offset;
  const uint16_t* right;
  int depth, columns;
  float* out;
  size_t out_stride;
  bool accumulate;
  const uint16_t* next;  // as large as `right`, to prefetch
};

template <int Queries, int Vectors>
void multiply_halves(const HalfProduct& product, int query, int column) {
  float* out = product.out + query * product.out_stride + column;
  const float* left[Queries];
  Floats sums[Queries][Vectors];
  HOTSET_UNROLL
  for (int q = 0; q < Queries; ++q) {
    left[q] = product.left[query + q] + product.left_offset;
    HOTSET_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[q][v] = product.accumulate ? load<Floats>(out + q * product.out_stride + v * kLanes) : Floats{};
    }
  }
  size_t offset = column;
  for (int i = 0; i < product.depth; ++i, offset += product.columns) {
    __builtin_prefetch(product.next + offset, 0, 2);
    if (Vectors * kLanes > 32) __builtin_prefetch(product.next + offset + 32, 0, 2);
    HOTSET_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Floats right = load_halves(product.right + offset + v * kLanes);
      HOTSET_UNROLL
      for (int q = 0; q < Queries; ++q) sums[q][v] = multiply_add(splat(left[q][i]), right, sums[q][v]);
    }
  }
  HOTSET_UNROLL
  for (int q = 0; q < Queries; ++q) {
    HOTSET_UNROLL
    for (int v = 0; v < Vectors; ++v) store(out + q * product.out_stride + v * kLanes, sums[q][v]);
  }
}

void multiply_halves(const HalfProduct& product, int queries) {
  in_runs<kInputsAtOnce>(queries, [&](auto run, int query) HOTSET_LAMBDA {
    constexpr int kQueries = run.value, kVectors = 2 * kQueries <= kInputsAtOnce ? 4 : 2;
    in_runs<kVectors>((product.columns + kLanes - 1) / kLanes, [&](auto vectors, int first) HOTSET_LAMBDA {
      multiply_halves<kQueries, vectors.value>(product, query, first * kLanes);
    });
  });
}

// Turns a query's scores into weights. Those of positions that it cannot see, up to `size`, become 0 and add nothing.
void weigh(float* scores, int visible, int size, float scale, float* out) {
  const int padded = (size + kLanes - 1) / kLanes * kLanes;
  for (int i = 0; i < visible; i += kLanes) store(scores + i, load<Floats>(scores + i) * scale);
  for (int i = visible; i < padded; ++i) scores[i] = -kInfinity;
  const float top = maximum(scores, padded);
  Floats sums = {};
  for (int i = 0; i < padded; i += kLanes) {
    const Floats weights = exp_of_negative(load<Floats>(scores + i) - top);
    store(scores + i, weights);
    sums += weights;
  }
  out[0] = top;
  out[1] = sum_lanes(sums);
}

void attend(const Span& span) {
  constexpr int kStride = kSpanTokens + kWidestVector;  // not a power of two, which would crowd the cache's sets
  alignas(kLineBytes) float scores[kSpanQueries][kStride];
  const int size = span.visible[span.count - 1], pages = (size + kPageTokens - 1) / kPageTokens;
  const size_t values = size_t(kPageTokens) * span.width;
  for (int page = 0; page < pages; ++page) {
    const uint16_t* next = page + 1 < pages ? span.pages[page + 1] : span.pages[0] + values;
    multiply_halves({span.queries, 0, span.pages[page], span.width, kPageTokens, scores[0] + page * kPageTokens,
                     kStride, false, next},
                    span.count);
  }
  const float* weights[kSpanQueries];
  for (int q = 0; q < span.count; ++q) {
    weigh(scores[q], span.visible[q], size, span.scale, span.out + q * span.out_stride);
    weights[q] = scores[q];
  }
  for (int page = 0; page < pages; ++page) {
    const int first = page * kPageTokens;
    multiply_halves({weights, first, span.pages[page] + values, smaller(kPageTokens, size - first), span.width,
                     span.out + 2, span.out_stride, page > 0, span.pages[smaller(page + 1, pages - 1)] + values},
                    span.count);
  }
}

}  // namespace
}  // namespace hotset
