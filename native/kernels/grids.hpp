// Turns a piece's indices into a grid, and its 32 sign bits, into codes: look_up_grid<Format>(indices, signs, codes).
#pragma once

#include "unpacking.hpp"

namespace hotset {
namespace {

// Four indices a lane, a byte of each in either word.
struct Indices {
  Words low, high;
};

#ifdef HOTSET_BYTE_PERMUTES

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

// The whole grid passes through registers, which beats gathers, and by far on AMD's cores.
template <class Format>
HOTSET_INLINE void look_up_grid(const Indices* indices, Words signs, Words* codes) {
  const Codebook& book = codebooks[int(Format::kBook)];
  const Words levels = levels_of<Format>();
  const auto set = [&](int i, Words numbers) HOTSET_LAMBDA {
    const Words index = (numbers & kEachByte * 7) | (fields_from(signs, 4 * i - 3, 1) & ~(kEachByte * 7));
    codes[i] = permute_64(levels, index);  // the table repeats, so stray upper bits do no harm
  };
  HOTSET_UNROLL
  for (int word = 0; word < 8 / Format::kWidth; ++word) {
    const Words first = look_up_plane<Format::kEntries>(book.planes[0], indices[word]);
    const Words second = look_up_plane<Format::kEntries>(book.planes[1], indices[word]);
    if constexpr (Format::kWidth == 8) {
      HOTSET_UNROLL
      for (int i = 0; i < 8; ++i) set(i, fields_from(i % 2 ? second : first, i / 2 * 8, 2));
    } else {
      constexpr uint32_t kEven = 0x00ff00ff;
      const Words entries[] = {(first & kEven) | (second << 8 & ~kEven), (first >> 8 & kEven) | (second & ~kEven)};
      HOTSET_UNROLL
      for (int i = 0; i < 4; ++i) set(4 * word + i, fields_from(entries[i % 2], i / 2 * 16, 4));
    }
  }
}

#else

template <class Format>
HOTSET_INLINE void look_up_grid(const Indices* indices, Words signs, Words* codes) {
  constexpr int kWords = 8 / Format::kWidth;
  constexpr uint32_t kEven = 0x00ff00ff;
  uint16_t places[kWords][2][2 * kLanes];  // [..][i % 2][2 * lane + i / 2] for index i
  HOTSET_UNROLL
  for (int word = 0; word < kWords; ++word) {
    const auto [low, high] = indices[word];
    store(places[word][0], (low & kEven) | (high << 8 & ~kEven));
    store(places[word][1], (low >> 8 & kEven) | (high & ~kEven));
  }
  asm("" : "+m"(places));  // loads from memory are cheaper than taking lanes out of registers

  const auto entry = [&](int i) HOTSET_LAMBDA {
    return gather(codebooks[int(Format::kBook)].nibbles, places[i / 4][i % 2] + i % 4 / 2);
  };
  const Words levels = levels_of<Format>(), sorted_signs = by_byte(signs);
  HOTSET_UNROLL
  for (int i = 0; i < 4; ++i) {
    Words eight = kWords == 1 ? entry(i) : entry(2 * i) | entry(2 * i + 1) << 4;
    eight |= sorted_signs << (3 - i) & kEachByte * 0x88;
    codes[2 * i] = look_up(levels, bits(eight, 0, 4));
    codes[2 * i + 1] = look_up(levels, bits(eight, 4, 4));
  }
}

#endif

}  // namespace
}  // namespace hotset
