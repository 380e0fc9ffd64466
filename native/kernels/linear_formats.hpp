// The formats whose weights are a scale times a stored integer, less an offset.
#pragma once

#include "unpacking.hpp"

namespace hotset {
namespace {

struct Q8_0 : Layout<32, 34, 32, 255, kByteZero> {
  static HOTSET_INLINE void unpack(Columns block, int, Piece& out) {
    HOTSET_UNROLL
    for (int i = 0; i < 8; ++i) out.codes[i] = block[i] ^ kEachByte * kZero;
  }
};

// An f16 scale, an f16 least weight if Least, the fifth bits if any, then nibbles: byte i has weights i and i + 16.
template <int Bits, bool Least>
struct Nibbles : Layout<32, 2 + 2 * Least + 4 * Bits, 32, (1 << Bits) - 1, Least ? 0 : 1 << (Bits - 1)> {
  static constexpr bool kMinimums = Least;

  static HOTSET_INLINE void unpack(Columns block, int, Piece& out) {
    HOTSET_UNROLL
    for (int i = 0; i < 8; ++i) {
      out.codes[i] = bits(block[Least + Bits - 4 + i % 4], i / 4 * 4, 4);
      if (Bits == 5) out.codes[i] |= bits(by_byte(block[Least]), i / 2 + i % 2 * 4, 1, 4);
    }
  }

  static HOTSET_INLINE Factors factors(Columns block) {
    return Least ? two_halves(block[0] ^ 0x80000000) : Factors{load_halves(block.odd)};
  }
};

// An f16 scale, then four neighbouring weights a byte.
struct Q2_0 : Layout<64, 18, 32, 3, 1> {
  static HOTSET_INLINE void unpack(Columns block, int piece, Piece& out) {
    HOTSET_UNROLL
    for (int i = 0; i < 8; ++i) {
      out.codes[i] = bits(exchange<2, 4>(exchange<1, 3>(block[2 * piece + i / 4])), i % 4 * 2, 2);
    }
  }
};

// Sixteen bytes of 4-bit scales and minimums, 64 of bit pairs, two f16 factors.
struct Q2_K : Layout<256, 84, 16, 3, 0> {
  static constexpr bool kMinimums = true;

  static HOTSET_INLINE void unpack(Columns block, int piece, Piece& out) {
    HOTSET_UNROLL
    for (int i = 0; i < 8; ++i) out.codes[i] = bits(block[4 + piece / 4 * 8 + i], piece % 4 * 2, 2);
    HOTSET_UNROLL
    for (int half = 0; half < 2; ++half) {
      out.scales[half] = field(block[piece / 2], piece % 2 * 16 + 8 * half, 4);
      out.minimums[half] = field(block[piece / 2], piece % 2 * 16 + 8 * half + 4, 4);
    }
  }

  static HOTSET_INLINE Factors factors(Columns block) { return two_halves(block[20]); }
};

// 32 bytes of third bits, 64 of bit pairs, sixteen 6-bit scales as nibbles and then bit pairs, an f16 factor.
struct Q3_K : Layout<256, 110, 16, 7, 4> {
  static constexpr bool kOddFirst = false;

  static HOTSET_INLINE void unpack(Columns block, int piece, Piece& out) {
    HOTSET_UNROLL
    for (int i = 0; i < 8; ++i) {
      out.codes[i] = bits(block[8 + piece / 4 * 8 + i], piece % 4 * 2, 2) | bits(block[i], piece, 1, 2);
    }
    const Words four = bits(block[24 + piece / 2 % 2], piece / 4 * 4, 4) | bits(block[26], piece / 2 * 2, 2, 4);
    HOTSET_UNROLL
    for (int half = 0; half < 2; ++half) out.scales[half] = unsigned_byte(four, piece % 2 * 2 + half) - 32;
  }
};

// Q4_K and Q5_K: two f16 factors, eight 6-bit scales and minimums, the fifth bits if any, then the nibbles.
template <int Bits>
struct NibblesK : Layout<256, 16 + 32 * Bits, 32, (1 << Bits) - 1, 0> {
  static constexpr bool kMinimums = true;

  static HOTSET_INLINE void unpack(Columns block, int piece, Piece& out) {
    HOTSET_UNROLL
    for (int i = 0; i < 8; ++i) {
      out.codes[i] = bits(block[4 + 8 * (Bits - 4) + piece / 2 * 8 + i], piece % 2 * 4, 4);
      if (Bits == 5) out.codes[i] |= bits(block[4 + i], piece, 1, 4);
    }
    const auto six_bits = [&](int which) HOTSET_LAMBDA {
      if (piece < 4) return field(block[1 + which], 8 * piece, 6);
      return unsigned_byte(bits(block[3], 4 * which, 4) | bits(block[1 + which], 6, 2, 4), piece - 4);
    };
    out.scales[0] = six_bits(0);
    out.minimums[0] = six_bits(1);
  }

  static HOTSET_INLINE Factors factors(Columns block) { return two_halves(block[0]); }
};

// 128 bytes of nibbles, 64 of top bit pairs, sixteen int8 scales, an f16 factor.
struct Q6_K : Layout<256, 210, 16, 63, 32> {
  static constexpr bool kOddFirst = false;

  static HOTSET_INLINE void unpack(Columns block, int piece, Piece& out) {
    const int half = piece / 4, quarter = piece % 4;
    HOTSET_UNROLL
    for (int i = 0; i < 8; ++i) {
      out.codes[i] = bits(block[16 * half + quarter % 2 * 8 + i], quarter / 2 * 4, 4) |
                     bits(block[32 + 8 * half + i], 2 * quarter, 2, 4);
    }
    HOTSET_UNROLL
    for (int side = 0; side < 2; ++side) out.scales[side] = signed_byte(block[48 + piece / 2], piece % 2 * 2 + side);
  }
};

}  // namespace
}  // namespace hotset
