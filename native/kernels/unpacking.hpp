// What every quantised format is written with. A format unpacks one block from each of kLanes weight rows, one row a
// lane, into this form:
//
//     weight = factors.scale * scale * (code - kZero) - factors.minimum * minimum
//
// Its `unpack(block, i, piece)` gives weights 32i to 32i + 31, and its `factors(block)` the rest. Each kGroup weights
// share a scale, which is within 2^10, and a minimum. A format has either a kZero or minimums.
#pragma once

#include "vector_math.hpp"

namespace hotset {
namespace {

// One block of kLanes rows of an interleaved tile (see tiles.hpp).
struct Columns {
  const uint8_t* words;
  const uint8_t* odd;  // the one or two bytes of each row that fill no word

  HOTSET_INLINE Words operator[](int word) const { return load<Words>(words + 4 * kTileRows * word); }
};

struct Piece {
  Words codes[8];  // four bytes a lane, none above kMaxCode
  // Formats with groups of 16 set both of each. A format whose block is one group sets none.
  Ints scales[2] = {Ints{} + 1, Ints{} + 1}, minimums[2] = {Ints{} + 1, Ints{} + 1};
};

struct Factors {
  Floats scale, minimum = {};
};

// The defaults suit a block that starts with an f16 scale.
template <int Block, int Bytes, int Group, int MaxCode, int Zero>
struct Layout {
  static constexpr int kBlock = Block, kBytes = Bytes, kGroup = Group, kMaxCode = MaxCode, kZero = Zero;
  static constexpr bool kMinimums = false;
  static constexpr bool kOddFirst = true;  // the bytes that fill no word start the block, rather than end it
  static constexpr Book kBook = Book::kNone;

  static HOTSET_INLINE Factors factors(Columns block) { return {load_halves(block.odd)}; }
};

constexpr uint32_t kEachByte = 0x01010101;

// The kZero of codes that fill a signed byte.
constexpr int kByteZero = kSignedCodes ? 0 : 128;

// `count` bits from bit `from` of each byte, moved to bit `to`.
HOTSET_INLINE Words bits(Words x, int from, int count, int to = 0) {
  return (from >= to ? x >> (from - to) : x << (to - from)) & kEachByte * (((1 << count) - 1) << to);
}

HOTSET_INLINE Ints field(Words x, int from, int count) { return Ints(x >> from & ((1 << count) - 1)); }
HOTSET_INLINE Ints unsigned_byte(Words x, int index) { return field(x, 8 * index, 8); }
HOTSET_INLINE Ints signed_byte(Words x, int index) { return Ints(x << (24 - 8 * index)) >> 24; }
HOTSET_INLINE Factors two_halves(Words x) { return {low_halves(x), low_halves(x >> 16)}; }

// Moves each bit of a lane to the place whose number has bits Low and High exchanged.
template <int Low, int High>
HOTSET_INLINE Words exchange(Words x) {
  constexpr uint32_t kWithBit[] = {0xaaaaaaaa, 0xcccccccc, 0xf0f0f0f0, 0xff00ff00, 0xffff0000};
  constexpr int kDistance = (1 << High) - (1 << Low);
  const Words differing = (x ^ x >> kDistance) & (kWithBit[Low] & ~kWithBit[High]);
  return x ^ differing ^ differing << kDistance;
}

// Takes a bit for each of a piece's weights, in order. Those of codes[i] end up as bit i / 2 + i % 2 * 4 of each byte.
HOTSET_INLINE Words by_byte(Words x) { return exchange<1, 4>(exchange<0, 3>(x)); }

// A codebook's sixteen levels as codes, ready for look_up.
template <class Format>
HOTSET_INLINE Words levels_of() {
  using Sixteen = Vector<uint8_t, 16>;
  return as_table(load<Sixteen>(codebooks[int(Format::kBook)].levels) + uint8_t(Format::kZero));
}

}  // namespace
}  // namespace hotset
