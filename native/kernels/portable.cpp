// Any CPU: the compiler lowers these vectors to whatever its baseline has. A partial is two int16 sums a lane.
#include "lanes.hpp"

namespace hotset {
namespace {

constexpr int kLanes = 4;
constexpr int kInputsAtOnce = 2;
constexpr bool kSignedCodes = false;
constexpr int kPartialLimit = INT16_MAX;
using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;
using Words = Vector<uint32_t, kLanes>;
using Shorts = Vector<int16_t, 2 * kLanes>;
using UnsignedShorts = Vector<uint16_t, 2 * kLanes>;
using Halves = Vector<uint16_t, kLanes>;

HOTSET_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

HOTSET_INLINE Floats low_halves(Words words) {
  const Ints magnitude = Ints(words & 0x7fff);
  const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Ints normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7c00) & (112 << 23));
  return Floats(Words(magnitude < 0x400 ? subnormal : normal) | (words & 0x8000) << 16);
}

HOTSET_INLINE Words load_shorts(const void* from) { return __builtin_convertvector(load<Halves>(from), Words); }

HOTSET_INLINE Words load_bytes(const void* from) {
  return __builtin_convertvector(load<Vector<uint8_t, kLanes>>(from), Words);
}

HOTSET_INLINE Floats load_halves(const void* from) { return low_halves(load_shorts(from)); }

// Rounds to the nearest, ties to even. x is within f16's range, or NaN.
HOTSET_INLINE void store_halves(void* to, Floats x) {
  const Words magnitude = Words(x) & 0x7fffffff;
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - (126 << 23);  // 0.5's last bit is worth 2^-24
  const Words normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words bits = x != x ? Words{} + 0x7e00 : magnitude < (113 << 23) ? subnormal : normal;
  store(to, __builtin_convertvector(bits | (Words(x) >> 16 & 0x8000), Halves));
}

HOTSET_INLINE void store_bytes(void* to, Ints x) { store(to, __builtin_convertvector(x, Vector<int8_t, kLanes>)); }

HOTSET_INLINE bool any(Ints mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }

HOTSET_INLINE void load_columns(const uint8_t* first, size_t stride, Words* out) {
  const auto a = load<Words>(first), b = load<Words>(first + stride);
  const auto c = load<Words>(first + 2 * stride), d = load<Words>(first + 3 * stride);
  HOTSET_UNROLL
  for (int i = 0; i < 4; ++i) out[i] = Words{a[i], b[i], c[i], d[i]};
}

HOTSET_INLINE Words as_table(Vector<uint8_t, 16> bytes) { return Words(bytes); }

__attribute__((noinline)) Words look_up(Words table, Words indices) {
  const auto from = Vector<uint8_t, 16>(table);
  auto bytes = Vector<uint8_t, 16>(indices);
  HOTSET_UNROLL
  for (int i = 0; i < 16; ++i) bytes[i] = from[bytes[i]];
  return Words(bytes);
}

HOTSET_INLINE void gather(const uint32_t* table, const uint32_t* pairs, Words& lower, Words& upper) {
  lower = Words{table[pairs[0] & 0xffff], table[pairs[1] & 0xffff], table[pairs[2] & 0xffff], table[pairs[3] & 0xffff]};
  upper = Words{table[pairs[0] >> 16], table[pairs[1] >> 16], table[pairs[2] >> 16], table[pairs[3] >> 16]};
}

HOTSET_INLINE Ints add_pairs(Ints total, Words a, Words b) {
  return total + (Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
}

HOTSET_INLINE Ints dot_bytes(Ints partial, Words codes, Words x) {
  const Shorts even = (Shorts(codes) & 0xff) * (Shorts(UnsignedShorts(x) << 8) >> 8);
  const Shorts odd = Shorts(UnsignedShorts(codes) >> 8) * (Shorts(x) >> 8);
  return Ints(Shorts(partial) + even + odd);
}

HOTSET_INLINE Words as_multiplier(Ints scale) { return Words(scale); }

HOTSET_INLINE Ints add_partial(Ints total, Ints partial, Words multiplier) {
  return total + ((Ints(Words(partial) << 16) >> 16) + (partial >> 16)) * Ints(multiplier);
}

}  // namespace
}  // namespace hotset

#include "table.hpp"

const hotset::Kernels hotset::kPortableKernels = hotset::kTable;
