// What a row attends to, and how its result is finished. Defines: HEAD_DIM, and BLOCK (0 unless the layer is sparse).
#pragma once
#include "common.cuh"

constexpr float LOG2_E = 1.44269504f;  // scores are kept in powers of two

// A row sees tokens `first` to `last`. They are positions; but in a sparse layer they count through the row's chosen
// blocks, laid end to end, and then its unfinished one.
struct AttentionSpan {
  int first, last;
  int chosen, skipped;  // the tokens in chosen blocks, and in the others

  // `reach` is a sliding layer's window, a sparse one's most blocks, or else 0.
  DEVICE AttentionSpan(int position, int reach) : first(0), last(position), chosen(0), skipped(0) {
    if constexpr (BLOCK > 0) {
      int whole = (position + 1) / BLOCK * BLOCK;
      chosen = min(whole, reach * BLOCK);
      skipped = whole - chosen;
      last -= skipped;
    } else if (reach) {
      first = max(position + 1 - reach, 0);
    }
  }

  DEVICE int position_of(int token, const int* blocks) const {
    if constexpr (BLOCK > 0) return token < chosen ? blocks[token / BLOCK] * BLOCK + token % BLOCK : token + skipped;
    return token;
  }
};

// The softmax's denominator, with the head's sink if the layer has them.
DEVICE float with_sink(float total, float row_max, const float* sinks, int head) {
  return sinks ? total + exp2f(sinks[head] * LOG2_E - row_max) : total;
}

// A gated layer has the gates after each head's query.
DEVICE float gated(float value, const float* query, int query_stride, int i) {
  return query_stride > HEAD_DIM ? value * sigmoid(query[HEAD_DIM + i]) : value;
}
