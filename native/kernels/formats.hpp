// The quantised formats. Each unpacks one block from each of kLanes weight rows, one row a lane, into this form:
//
//     weight = factors.scale * scale * (code - kZero) - factors.minimum * minimum
//
// `unpack` calls emit(group, codes, scale, minimum) for each kGroup weights, in any order, and returns the factors.
// `codes` is kGroup / 4 Words of four unsigned bytes, none above kMaxCode. Scales are within 2^10, and 1 where a block
// is one group. A format has either a kZero or minimums.
#pragma once

#include "vector_math.hpp"

namespace hotset {
namespace {

struct Rows {
  const uint8_t* first;
  size_t stride;

  // Bytes offset..offset + 4 * Count of each row.
  template <int Count>
  HOTSET_INLINE void read(int offset, Words (&out)[Count]) const {
    HOTSET_UNROLL
    for (int i = 0; i < Count; i += 4) load_columns(first + offset + 4 * i, stride, out + i);
  }
};

struct Factors {
  Floats scale, minimum;
};

constexpr uint32_t kEachByte = 0x01010101;

// `count` bits from bit `from` of each byte, moved to bit `to`.
HOTSET_INLINE Words bits(Words x, int from, int count, int to = 0) {
  return (from >= to ? x >> (from - to) : x << (to - from)) & kEachByte * (((1 << count) - 1) << to);
}

HOTSET_INLINE Ints unsigned_byte(Words x, int index) { return Ints(x >> 8 * index & 0xff); }
HOTSET_INLINE Ints signed_byte(Words x, int index) { return Ints(x << (24 - 8 * index)) >> 24; }

// An f16 scale, then 32 weights.
template <int Bytes, int MaxCode>
struct SmallBlock {
  static constexpr int kBlock = 32, kBytes = Bytes, kGroup = 32, kMaxCode = MaxCode, kZero = (MaxCode + 1) / 2;

  template <class Emit>
  static HOTSET_INLINE Factors finish(Rows rows, const Words* codes, Emit emit) {
    emit(0, codes, Ints{} + 1, Ints{});
    Words head[4];
    rows.read(0, head);
    return {low_halves(head[0]), Floats{}};
  }
};

struct Q8_0 : SmallBlock<34, 255> {
  template <class Emit>
  static HOTSET_INLINE Factors unpack(Rows rows, Emit emit) {
    Words codes[8];
    rows.read(2, codes);
    HOTSET_UNROLL
    for (Words& code : codes) code ^= kEachByte * 0x80;
    return finish(rows, codes, emit);
  }
};

struct Q4_0 : SmallBlock<18, 15> {
  template <class Emit>
  static HOTSET_INLINE Factors unpack(Rows rows, Emit emit) {
    Words packed[4], codes[8];
    rows.read(2, packed);
    HOTSET_UNROLL
    for (int i = 0; i < 8; ++i) codes[i] = bits(packed[i % 4], i / 4 * 4, 4);
    return finish(rows, codes, emit);
  }
};

// Q4_K and Q5_K: two f16 factors, eight 6-bit scales and minimums, the fifth bits if any, then the nibbles.
template <int Bits>
struct NibblesK {
  static constexpr int kBlock = 256, kBytes = 16 + 32 * Bits, kGroup = 32, kMaxCode = (1 << Bits) - 1, kZero = 0;

  template <class Emit>
  static HOTSET_INLINE Factors unpack(Rows rows, Emit emit) {
    Words head[4], fifths[8];
    rows.read(0, head);
    if constexpr (Bits == 5) rows.read(16, fifths);
    const Words scales[] = {bits(head[1], 0, 6), bits(head[3], 0, 4) | bits(head[1], 6, 2, 4)};
    const Words minimums[] = {bits(head[2], 0, 6), bits(head[3], 4, 4) | bits(head[2], 6, 2, 4)};
    Words packed[8];
    HOTSET_UNROLL
    for (int group = 0; group < 8; ++group) {
      if (group % 2 == 0) rows.read(kBytes - 128 + 16 * group, packed);
      Words codes[8];
      HOTSET_UNROLL
      for (int i = 0; i < 8; ++i) {
        codes[i] = bits(packed[i], group % 2 * 4, 4);
        if constexpr (Bits == 5) codes[i] |= bits(fifths[i], group, 1, 4);
      }
      emit(group, codes, unsigned_byte(scales[group / 4], group % 4), unsigned_byte(minimums[group / 4], group % 4));
    }
    return {low_halves(head[0]), low_halves(head[0] >> 16)};
  }
};

// 128 bytes of nibbles, 64 of top bit pairs, sixteen int8 scales, an f16 factor.
struct Q6_K {
  static constexpr int kBlock = 256, kBytes = 210, kGroup = 16, kMaxCode = 63, kZero = 32;

  template <class Emit>
  static HOTSET_INLINE Factors unpack(Rows rows, Emit emit) {
    Words scales[4], tops[4], nibbles[4], tail[4];
    rows.read(192, scales);
    HOTSET_UNROLL
    for (int step = 0; step < 16; ++step) {  // in an order that reads each byte once
      const int half = step / 8, side = step / 4 % 2, column = step / 2 % 2, upper = step % 2;
      if (step % 4 == 0) rows.read(128 + 32 * half + 16 * side, tops);
      if (!upper) rows.read(64 * half + 32 * column + 16 * side, nibbles);
      const int quarter = 2 * upper + column, group = 8 * half + 2 * quarter + side;
      Words codes[4];
      HOTSET_UNROLL
      for (int i = 0; i < 4; ++i) codes[i] = bits(nibbles[i], 4 * upper, 4) | bits(tops[i], 2 * quarter, 2, 4);
      emit(group, codes, signed_byte(scales[group / 4], group % 4), Ints{});
    }
    rows.read(kBytes - 16, tail);
    return {low_halves(tail[3] >> 16), Floats{}};
  }
};

}  // namespace
}  // namespace hotset
