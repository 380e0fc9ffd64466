// The part of the vector layer (see lanes.hpp) for instruction sets whose dot_bytes sums into whole lanes.
#pragma once

#include "lanes.hpp"

namespace hotset {
namespace {

constexpr int kPartialLimit = INT32_MAX;

HOTSET_INLINE Words as_multiplier(Ints scale) { return Words(scale); }

HOTSET_INLINE Ints add_partial(Ints total, Ints partial, Words multiplier) {
  return total + partial * Ints(multiplier);
}

}  // namespace
}  // namespace hotset
