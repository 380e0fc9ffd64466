// AVX-512 F, BW, DQ, VL and VNNI; and for the grids alone, VBMI and GFNI.
#include <immintrin.h>

#include "lanes.hpp"

namespace hotset {
namespace {

constexpr int kLanes = 16;
constexpr int kInputsAtOnce = 8;
constexpr bool kSignedCodes = false;
using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;
using Words = Vector<uint32_t, kLanes>;

HOTSET_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

HOTSET_INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

HOTSET_INLINE void store_halves(void* to, Floats x) { store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

HOTSET_INLINE Floats low_halves(Words words) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(words))); }

HOTSET_INLINE Words load_shorts(const void* from) { return Words(_mm512_cvtepu16_epi32(load<__m256i>(from))); }

HOTSET_INLINE Words load_bytes(const void* from) { return Words(_mm512_cvtepu8_epi32(load<__m128i>(from))); }

HOTSET_INLINE void store_bytes(void* to, Ints x) { store(to, _mm512_cvtsepi32_epi8(__m512i(x))); }

HOTSET_INLINE bool any(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)) != 0; }

HOTSET_INLINE void load_columns(const uint8_t* first, size_t stride, Words* out) {
  __m512i rows[4];  // rows i, i + 4, i + 8 and i + 12
  HOTSET_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm512_castsi128_si512(load<__m128i>(first + i * stride));
    rows[i] = _mm512_inserti32x4(rows[i], load<__m128i>(first + (i + 4) * stride), 1);
    rows[i] = _mm512_inserti32x4(rows[i], load<__m128i>(first + (i + 8) * stride), 2);
    rows[i] = _mm512_inserti32x4(rows[i], load<__m128i>(first + (i + 12) * stride), 3);
  }
  const __m512i low01 = _mm512_unpacklo_epi32(rows[0], rows[1]), high01 = _mm512_unpackhi_epi32(rows[0], rows[1]);
  const __m512i low23 = _mm512_unpacklo_epi32(rows[2], rows[3]), high23 = _mm512_unpackhi_epi32(rows[2], rows[3]);
  out[0] = Words(_mm512_unpacklo_epi64(low01, low23));
  out[1] = Words(_mm512_unpackhi_epi64(low01, low23));
  out[2] = Words(_mm512_unpacklo_epi64(high01, high23));
  out[3] = Words(_mm512_unpackhi_epi64(high01, high23));
}

HOTSET_INLINE Words as_table(Vector<uint8_t, 16> bytes) { return Words(_mm512_broadcast_i32x4(__m128i(bytes))); }

HOTSET_INLINE Words look_up(Words table, Words indices) {
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

// VBMI and GFNI are written as assembly and have no compiler flag, so that they cannot stray into the other kernels.
#define HOTSET_BYTE_PERMUTES

HOTSET_INLINE Words permute_64(Words table, Words indices) {
  asm("vpermb %2, %1, %0" : "=v"(indices) : "v"(indices), "v"(table));
  return indices;
}

HOTSET_INLINE Words permute_128(const uint8_t* table, Words indices) {
  auto bytes = load<Words>(table);
  asm("vpermt2b %2, %1, %0" : "+v"(bytes) : "v"(indices), "vm"(load<Words>(table + 64)));
  return bytes;
}

// Byte i of each lane starts with bit first + i * step of that lane.
HOTSET_INLINE Words fields_from(Words x, int first, int step) {
  const uint32_t even = (64 + first) * 0x01010101 + step * 0x03020100;
  const auto places = Words(_mm512_set1_epi64(uint64_t(even + 0x20202020) << 32 | even));
  asm("vpmultishiftqb %2, %1, %0" : "=v"(x) : "v"(places), "v"(x));
  return x;
}

// Bit 7 - i of each byte becomes the parity of those of its bits that byte i of `picks` has.
HOTSET_INLINE Words mix_bits(Words x, uint64_t picks) {
  asm("vgf2p8affineqb $0, %2, %1, %0" : "=v"(x) : "v"(x), "vm"(_mm512_set1_epi64(picks)));
  return x;
}

// Bytes of `set` where `flags` has this bit, and otherwise of `clear`.
HOTSET_INLINE Words choose_bytes(Words flags, int bit, Words clear, Words set) {
  const __mmask64 mask =
      bit == 0x80 ? _mm512_movepi8_mask(__m512i(flags)) : _mm512_test_epi8_mask(__m512i(flags), _mm512_set1_epi8(bit));
  return Words(_mm512_mask_blend_epi8(mask, __m512i(clear), __m512i(set)));
}

HOTSET_INLINE Ints add_pairs(Ints total, Words a, Words b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(total), __m512i(a), __m512i(b)));
}

HOTSET_INLINE Ints dot_bytes(Ints partial, Words codes, Words x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(partial), __m512i(codes), __m512i(x)));
}

}  // namespace
}  // namespace hotset

#include "wide_partials.hpp"
// The table comes last.
#include "table.hpp"

const hotset::Kernels hotset::kAvx512VnniKernels = hotset::kTable;
