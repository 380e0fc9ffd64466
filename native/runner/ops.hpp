// The ops of plan/ops.py over raw memory, which Python owns and has sized for the backend's capacity.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "experts/experts.hpp"
#include "ops/matrix.hpp"
#include "runner/batch.hpp"

namespace hotset::ops {

constexpr int kMostTaps = 16;

using Vector = std::vector<float>;  // an optional one is empty if absent

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

struct Buffer {
  void* data;
  int width;
  bool outputs_only;
  int repeats = 1;  // rows here for each of the batch's

  float* floats(int row) const { return static_cast<float*>(data) + size_t(row) * width; }
  int32_t* integers(int row) const { return static_cast<int32_t*>(data) + size_t(row) * width; }
};

struct RmsNorm {
  Vector weight;
  float eps;
};

struct Rope {
  Vector frequencies;
  float magnitude;
};

// One layer's part of a KV pool. In a page, each KV head has its keys and then its values, as Span describes, and any
// index keys follow. Quantised, a head is int8 keys [width][kPageTokens], their f16 scales [width / 32][kPageTokens],
// int8 values [kPageTokens][width], and their scales [kPageTokens][width / 32].
struct AttentionSpec {
  uint8_t* data;      // in page 0
  size_t page_bytes;  // over all layers
  int queries, kv, width, sliding_window;
  bool gated, quantised;
  int index_width, block;

  int query_stride() const { return gated ? 2 * width : width; }
  size_t head_bytes() const { return size_t(2) * kPageTokens * (quantised ? width / 32 * 34 : 2 * width); }
  uint8_t* head(int page, int index) const { return data + page * page_bytes + index * head_bytes(); }
  const int32_t* page_list(const Batch& of, int row) const {
    return (sliding_window ? of.sliding_pages : of.pages).data() + of.first_page[row];
  }
};

// One layer's part of the state slots.
struct Slots {
  uint8_t* data;
  size_t stride;

  float* operator[](int slot) const { return reinterpret_cast<float*>(data + slot * stride); }
};

struct Embed {
  Matrix table;
  Buffer target;
  float scale;
};

struct Linear {
  Buffer source, target;
  std::vector<Matrix> weights;
  std::optional<RmsNorm> norm;
  bool swiglu, silu;
  float scale;
  bool accumulate;
  Vector bias;
  std::optional<Buffer> row_scales;
};

// target = [cosines | sines] of each row's position, times `magnitude`: once a batch, for all layers that share a
// rope.
struct Angles {
  Rope rope;
  Buffer target;
};

struct RopeStore {
  Buffer qkv, angles;
  AttentionSpec heads;
  bool adjacent;
  std::optional<RmsNorm> query_norm, key_norm;
};

struct Attend {
  Buffer qkv, target;
  AttentionSpec heads;
  float scale;
  Vector sinks;
  std::optional<Buffer> blocks;
};

struct Route {
  enum Gating { kSoftmax, kSigmoid, kSigmoidByLogit };

  Buffer source;
  std::optional<RmsNorm> norm;
  Matrix router;
  Buffer normed, ids, weights;
  bool renormalise;
  int gating;
  Vector bias, shared_gate;
  std::optional<Buffer> shared_weight;
};

struct RunExperts {
  Experts* experts;
  int layer;
  Buffer source, ids, weights, target;
  float scale;
};

struct GatherOutputs {
  Buffer source, target;
};

struct Sample {
  Buffer logits, tokens;
  std::optional<Buffer> probs;
};

struct Normalise {
  Buffer source, target;
  RmsNorm norm;
  int streams;
};

struct Add {
  Buffer source, target;
  std::optional<RmsNorm> norm;
  std::optional<Buffer> gates;
  bool accumulate;
};

struct HyperMix {
  Buffer source, gates, target;
};

struct NgramEmbed {
  Buffer target;
};

struct PleGate {
  Buffer memory, streams, normed;
  RmsNorm key_norm, query_norm, out_norm;
};

struct MtpConcat {
  Buffer embedded, hidden, target;
  RmsNorm token_norm, hidden_norm;
};

struct Convolve {
  Buffer source, target;
  Slots slots;
  Vector weights;  // [taps][width]
  int dilation;
  bool accumulate;
};

struct DeltaRule {
  Buffer qkv, gates, target;
  Slots slots;
  int keys, values, width;
  Vector rates, shifts;
  RmsNorm norm;
  bool sigmoid;

  float* logged(int slot, int row) const {
    return slots[slot] + size_t(values) * width * width + size_t(row) * (qkv.width + 2 * values);
  }
};

struct SparseIndexer {
  Buffer source, blocks;
  AttentionSpec heads;
  Rope rope;
  bool adjacent;
  RmsNorm query_norm, key_norm;
};

using Op = std::variant<Embed, Linear, Angles, RopeStore, Attend, Route, RunExperts, GatherOutputs, Sample, Normalise,
                        Add, HyperMix, NgramEmbed, PleGate, MtpConcat, Convolve, DeltaRule, SparseIndexer>;

}  // namespace hotset::ops
