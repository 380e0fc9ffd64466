// What the grid formats are unpacked with, by byte permutes or by plain loads:
//   GridBlock<Format>    a block, whose set_codes makes a piece's codes from Format::indices and its 32 sign bits
//   spread<Bits>(x)      the four lowest fields, one to a byte; only permutes leave stray bits
//   with_parity(signs)   each byte's seven signs, and an eighth that makes the minuses even
#pragma once

#include "unpacking.hpp"

namespace hotset {
namespace {

// Four indices a lane, a byte of each in either word. Format::indices(block, i) gives the i-th four of a block.
struct Indices {
  Words low, high;
};

constexpr uint32_t kEven = 0x00ff00ff;  // bytes

#ifdef HOTSET_BYTE_PERMUTES

template <int Bits>
HOTSET_INLINE Words spread(Words x) {
  return fields_from(x, 0, Bits);
}

HOTSET_INLINE Words with_parity(Words signs) { return mix_bits(signs, 0x010204081020407f); }

// One byte for each of 64 indices, from Size of them at `table`.
template <int Size>
HOTSET_INLINE Words look_up_plane(const uint8_t* table, Indices indices) {
  if constexpr (Size == 128) {
    return permute_128(table, indices.low);
  } else {
    const Words lower = look_up_plane<Size / 2>(table, indices),
                upper = look_up_plane<Size / 2>(table + Size / 2, indices);
    return Size == 256 ? choose_bytes(indices.low, 0x80, lower, upper)
                       : choose_bytes(indices.high, Size / 512, lower, upper);
  }
}

// The whole grid passes through registers, so no entry needs a load of its own.
template <class Format>
struct GridBlock : Columns {
  HOTSET_INLINE explicit GridBlock(Columns block) : Columns(block) {}

  HOTSET_INLINE void set_codes(int piece, Words signs, Words* codes) const {
    const Codebook& book = codebooks[int(Format::kBook)];
    HOTSET_UNROLL
    for (int word = 0; word < 8 / Format::kWidth; ++word) {
      const Indices indices = Format::indices(*this, 8 / Format::kWidth * piece + word);
      const Words first = look_up_plane<Format::kEntries>(book.planes[0], indices);
      const Words second = look_up_plane<Format::kEntries>(book.planes[1], indices);
      const Words entries[] = {(first & kEven) | (second << 8 & ~kEven), (first >> 8 & kEven) | (second & ~kEven)};
      HOTSET_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Words nibbles = fields_from(entries[i % 2], i / 2 * 16, 4);
        // A permute reads six bits of an index, and the table of sixteen repeats, so stray upper bits do no harm.
        if constexpr (Format::kWidth == 4) {
          const Words sign = fields_from(signs, 4 * (4 * word + i) - 3, 1);
          codes[4 * word + i] = permute_64(levels_of<Format>(), (nibbles & kEachByte * 7) | (sign & ~(kEachByte * 7)));
        } else {
          const Words two_signs = fields_from(mix_bits(signs, 0x0110022004400880), 8 * i - 4, 2);
          const Words index = (nibbles & kEachByte * 15) | (two_signs & ~(kEachByte * 15));
          HOTSET_UNROLL
          for (int half = 0; half < 2; ++half) {
            codes[2 * i + half] =
                permute_64(Words(load<Vector<uint8_t, 64>>(book.pairs[half]) + uint8_t(Format::kZero)), index);
          }
        }
      }
    }
  }
};

#else

template <int Bits>
HOTSET_INLINE Words spread(Words x) {
  constexpr uint32_t kOne = (1 << Bits) - 1, kTwo = (1 << 2 * Bits) - 1;
  const Words pairs = (x & kTwo) | (x << (16 - 2 * Bits) & kTwo << 16);
  return (pairs & kOne * 0x00010001) | (pairs << (8 - Bits) & kOne * 0x01000100);
}

HOTSET_INLINE Words with_parity(Words signs) {
  Words parity = signs ^ signs << 4;
  parity ^= parity << 2;
  return signs | ((parity ^ parity << 1) & kEachByte * 0x80);
}

template <class Format>
struct GridBlock : Columns {
  static constexpr int kWords = 8 / Format::kWidth;  // of indices, in a piece

  uint32_t places[8 * kWords][2][kLanes];  // half i / 2 of [word][i % 2][lane] is that word's index i

  // All are stored before any is loaded, or each piece would wait for its own stores.
  HOTSET_INLINE explicit GridBlock(Columns block) : Columns(block) {
    HOTSET_UNROLL
    for (int word = 0; word < 8 * kWords; ++word) {
      const auto [low, high] = Format::indices(block, word);
      store(places[word][0], (low & kEven) | (high << 8 & ~kEven));
      store(places[word][1], (low >> 8 & kEven) | (high & ~kEven));
    }
  }

  HOTSET_INLINE void set_codes(int piece, Words signs, Words* codes) const {
    Words entries[4 * kWords];
    HOTSET_UNROLL
    for (int i = 0; i < 2 * kWords; ++i) {
      Words* first = entries + i / 2 * 4 + i % 2;
      gather(codebooks[int(Format::kBook)].nibbles, places[kWords * piece + i / 2][i % 2], first[0], first[2]);
    }
    const Words levels = levels_of<Format>(), sorted_signs = by_byte(signs);
    HOTSET_UNROLL
    for (int i = 0; i < 4; ++i) {
      Words eight = kWords == 1 ? entries[i] : entries[2 * i] | entries[2 * i + 1] << 4;
      eight |= sorted_signs << (3 - i) & kEachByte * 0x88;
      codes[2 * i] = look_up(levels, bits(eight, 0, 4));
      codes[2 * i + 1] = look_up(levels, bits(eight, 4, 4));
    }
  }
};

#endif

}  // namespace
}  // namespace hotset
