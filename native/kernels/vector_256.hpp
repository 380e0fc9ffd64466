// The part of the vector layer (see lanes.hpp) that AVX2 and AVX-VNNI share.
#pragma once

#include <immintrin.h>

#include "lanes.hpp"

namespace hotset {
namespace {

constexpr int kLanes = 8;
constexpr int kInputsAtOnce = 4;
constexpr bool kSignedCodes = false;
using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;
using Words = Vector<uint32_t, kLanes>;

HOTSET_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

HOTSET_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

HOTSET_INLINE void store_halves(void* to, Floats x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

HOTSET_INLINE Floats low_halves(Words words) {
  const auto low = __m256i(words & 0xffff);
  return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

HOTSET_INLINE Words load_shorts(const void* from) { return Words(_mm256_cvtepu16_epi32(load<__m128i>(from))); }

HOTSET_INLINE Words load_bytes(const void* from) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

HOTSET_INLINE void store_bytes(void* to, Ints x) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

HOTSET_INLINE bool any(Ints mask) { return _mm256_movemask_ps(__m256(mask)) != 0; }

HOTSET_INLINE void load_columns(const uint8_t* first, size_t stride, Words* out) {
  const uint8_t* fifth = first + 4 * stride;
  __m256i rows[4];  // rows i and i + 4
  HOTSET_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(first + i * stride)),
                                      load<__m128i>(fifth + i * stride), 1);
  }
  const __m256i low01 = _mm256_unpacklo_epi32(rows[0], rows[1]), high01 = _mm256_unpackhi_epi32(rows[0], rows[1]);
  const __m256i low23 = _mm256_unpacklo_epi32(rows[2], rows[3]), high23 = _mm256_unpackhi_epi32(rows[2], rows[3]);
  out[0] = Words(_mm256_unpacklo_epi64(low01, low23));
  out[1] = Words(_mm256_unpackhi_epi64(low01, low23));
  out[2] = Words(_mm256_unpacklo_epi64(high01, high23));
  out[3] = Words(_mm256_unpackhi_epi64(high01, high23));
}

HOTSET_INLINE Words as_table(Vector<uint8_t, 16> bytes) { return Words(_mm256_broadcastsi128_si256(__m128i(bytes))); }

HOTSET_INLINE Words look_up(Words table, Words indices) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

}  // namespace
}  // namespace hotset
