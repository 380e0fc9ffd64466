// The ops of plan/ops.py over raw memory, which Python owns and has sized for the backend's capacity.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "experts.hpp"
#include "matrix.hpp"

namespace hotset::ops {

struct Buffer {
  void* data;
  int width;
  bool outputs_only;

  float* floats(int row) const { return static_cast<float*>(data) + size_t(row) * width; }
  int32_t* integers(int row) const { return static_cast<int32_t*>(data) + size_t(row) * width; }
};

struct Norm {
  std::vector<float> weight;
  float eps;
};

// One layer's part of the KV pool. In a page, each KV head has its keys and then its values, as Span describes.
struct Heads {
  uint8_t* data;      // in page 0
  size_t page_bytes;  // over all layers
  int queries, kv, width;

  uint16_t* head(int page, int index) const {
    return reinterpret_cast<uint16_t*>(data + page * page_bytes) + size_t(index) * 2 * kPageTokens * width;
  }
};

struct Embed {
  Matrix table;
  Buffer target;
  float scale;
};

struct Project {
  Buffer source, target;
  std::vector<Matrix> weights;
  std::optional<Norm> norm;
  bool swiglu;
  float scale;
  bool accumulate;
};

// target = [cosines | sines] of each row's position, times `magnitude`: once a window, for all layers that share a
// rope.
struct Angles {
  std::vector<float> frequencies;
  float magnitude;
  Buffer target;
};

struct RopeStore {
  Buffer qkv, angles;
  Heads heads;
  bool adjacent;
  std::optional<Norm> query_norm, key_norm;
};

struct Attend {
  Buffer qkv, target;
  Heads heads;
  float scale;
};

struct Route {
  Buffer source;
  Norm norm;
  Matrix router;
  Buffer normed, ids, weights;
  bool renormalise;
};

struct RunExperts {
  Experts* experts;
  int layer;
  Buffer source, ids, weights, target;
  float scale;
};

struct Select {
  Buffer source, target;
};

struct Sample {
  Buffer logits, tokens;
};

using Op = std::variant<Embed, Project, Angles, RopeStore, Attend, Route, RunExperts, Select, Sample>;

}  // namespace hotset::ops
