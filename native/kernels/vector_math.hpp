// Small tools over any vector layer.
#pragma once

#include "kernels.hpp"
#include "lanes.hpp"

namespace hotset {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr int kLineBytes = 64;

constexpr int smaller(int a, int b) { return a < b ? a : b; }

template <int Value>
struct Constant {
  static constexpr int value = Value;
};

// Calls f(Constant<n>, first) on runs that cover 0..count: of Most, and then one shorter.
template <int Most, class F>
HOTSET_INLINE void in_runs(int count, F f, int first = 0) {
  for (; count - first >= Most; first += Most) f(Constant<Most>{}, first);
  if constexpr (Most > 1) in_runs<Most - 1>(count, f, first);
}

// Calls f(first, n) on runs of a vector or less that cover 0..size.
template <class F>
HOTSET_INLINE void in_vectors(int size, F f) {
  int first = 0;
  for (; first + kLanes <= size; first += kLanes) f(first, kLanes);
  if (first < size) f(first, size - first);
}

HOTSET_INLINE Floats splat(float x) { return x - Floats{}; }
HOTSET_INLINE Words splat_word(const void* from) { return Words{} + load<uint32_t>(from); }
HOTSET_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
HOTSET_INLINE Floats absolute(Floats x) { return Floats(Words(x) & 0x7fffffff); }
HOTSET_INLINE Floats larger(Floats x, Floats known) { return x > known ? x : known; }  // `known` if x is NaN

HOTSET_INLINE Floats load_some(const float* from, int count, float padding = 0) {
  if (count == kLanes) return load<Floats>(from);
  Floats x = splat(padding);
  __builtin_memcpy(&x, from, count * sizeof(float));
  return x;
}

HOTSET_INLINE void store_some(float* to, int count, Floats x) {
  if (count == kLanes) return store(to, x);
  __builtin_memcpy(to, &x, count * sizeof(float));
}

// Folds the upper half of the lanes onto the lower until one is left.
template <class T, int Lanes, class F>
HOTSET_INLINE T fold(Vector<T, Lanes> x, F f) {
  if constexpr (Lanes == 4) {
    const auto pairs = f(x, Vector<T, 4>{x[2], x[3], x[2], x[3]});
    return f(pairs[0], pairs[1]);
  } else {
    Vector<T, Lanes / 2> halves[2];
    __builtin_memcpy(halves, &x, sizeof x);
    return fold<T, Lanes / 2>(f(halves[0], halves[1]), f);
  }
}

HOTSET_INLINE float sum_lanes(Floats x) {
  return fold<float, kLanes>(x, [](auto a, auto b) HOTSET_LAMBDA { return a + b; });
}

HOTSET_INLINE int sum_lanes(Ints x) {
  return fold<int32_t, kLanes>(x, [](auto a, auto b) HOTSET_LAMBDA { return a + b; });
}

HOTSET_INLINE float largest_lane(Floats x) {
  return fold<float, kLanes>(x, [](auto a, auto b) HOTSET_LAMBDA { return a > b ? a : b; });
}

// Adding this to a small float leaves the nearest integer in the sum's low bits.
constexpr float kRounder = 0x1.8p23f;

// exp(x) for x <= 0, within 2e-7 of itself. It is 0 below -60, which keeps slow subnormals out of what follows.
HOTSET_INLINE Floats exp_of_negative(Floats x) {
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(kRounder));
  const Floats twos = shifted - kRounder;
  const Floats rest = multiply_add(twos, splat(2.12194440e-4f), multiply_add(twos, splat(-0.693359375f), x));
  constexpr float kTaylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
  Floats series = splat(1 / 5040.f);
  HOTSET_UNROLL
  for (const float term : kTaylor) series = multiply_add(series, rest, splat(term));
  return x < -60.f ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

// Asks for memory at the pace at which its owner uses it up, a tile ahead.
struct Prefetcher {
  const uint8_t* cursor;

  template <int Bytes>
  HOTSET_INLINE void advance() {
    // Or the compiler gathers a block's requests into one burst, and memory idles while the block is computed.
    asm volatile("" : "+r"(cursor) : : "memory");
    HOTSET_UNROLL
    for (int offset = 0; offset < Bytes; offset += kLineBytes) __builtin_prefetch(cursor + offset, 0, 2);
    cursor += Bytes;
  }
};

// Writes `count` finished sums for one input, from weight row `row` on.
HOTSET_INLINE void write_sums(const Product& product, int input, int row, int count, Floats sums) {
  float* out = product.out + input * product.out_stride + row;
  sums *= product.scale;
  store_some(out, count, product.accumulate ? load_some(out, count) + sums : sums);
}

}  // namespace
}  // namespace hotset
