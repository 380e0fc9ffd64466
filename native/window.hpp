// What one pass of a plan works on, as in plan/window.py.
#pragma once

#include <cstdint>
#include <span>

namespace hotset {

struct Draw {
  uint64_t seed;
  float temperature, top_p, min_p;
  int32_t top_k, first_edit, edits, mask, position;
};

struct Edit {
  int32_t token;
  float penalty, bias;
};

struct Window {
  std::span<const int32_t> tokens, positions, first_page, pages, outputs;
  std::span<const Draw> draws;
  std::span<const Edit> edits;
  std::span<const uint32_t> masks;  // [masks, ceil(vocabulary / 32)]

  int rows() const { return static_cast<int>(tokens.size()); }
};

}  // namespace hotset
