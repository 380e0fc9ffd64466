// Rounds activations to int8, for products with quantised weights.
#pragma once

#include "vector_math.hpp"

namespace hotset {
namespace {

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
