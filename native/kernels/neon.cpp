// AArch64 with the byte dot product.
#include <arm_neon.h>

#include "lanes.hpp"

namespace hotset {
namespace {

constexpr int kLanes = 4;
constexpr int kInputsAtOnce = 2;
constexpr bool kSignedCodes = true;
using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;
using Words = Vector<uint32_t, kLanes>;

HOTSET_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

HOTSET_INLINE Floats load_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }

HOTSET_INLINE void store_halves(void* to, Floats x) { store(to, vcvt_f16_f32(x)); }

HOTSET_INLINE Floats low_halves(Words words) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(words))); }

HOTSET_INLINE Words load_shorts(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }

HOTSET_INLINE Words load_bytes(const void* from) {
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from)))));
}

HOTSET_INLINE void store_bytes(void* to, Ints x) {
  const int16x4_t shorts = vmovn_s32(x);
  store(to, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

HOTSET_INLINE bool any(Ints mask) { return vmaxvq_u32(Words(mask)) != 0; }

HOTSET_INLINE void load_columns(const uint8_t* first, size_t stride, Words* out) {
  const auto a = load<Words>(first), b = load<Words>(first + stride);
  const auto c = load<Words>(first + 2 * stride), d = load<Words>(first + 3 * stride);
  const auto even_ab = uint64x2_t(vtrn1q_u32(a, b)), odd_ab = uint64x2_t(vtrn2q_u32(a, b));
  const auto even_cd = uint64x2_t(vtrn1q_u32(c, d)), odd_cd = uint64x2_t(vtrn2q_u32(c, d));
  out[0] = Words(vtrn1q_u64(even_ab, even_cd));
  out[1] = Words(vtrn1q_u64(odd_ab, odd_cd));
  out[2] = Words(vtrn2q_u64(even_ab, even_cd));
  out[3] = Words(vtrn2q_u64(odd_ab, odd_cd));
}

HOTSET_INLINE Words as_table(Vector<uint8_t, 16> bytes) { return Words(bytes); }

HOTSET_INLINE Words look_up(Words table, Words indices) {
  return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
}

HOTSET_INLINE void gather(const uint32_t* table, const uint32_t* pairs, Words& lower, Words& upper) {
  lower = Words{table[pairs[0] & 0xffff], table[pairs[1] & 0xffff], table[pairs[2] & 0xffff], table[pairs[3] & 0xffff]};
  upper = Words{table[pairs[0] >> 16], table[pairs[1] >> 16], table[pairs[2] >> 16], table[pairs[3] >> 16]};
}

HOTSET_INLINE Ints add_pairs(Ints total, Words a, Words b) {
  const auto left = int16x8_t(a), right = int16x8_t(b);
  return total + vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
}

HOTSET_INLINE Ints dot_bytes(Ints partial, Words codes, Words x) {
  return vdotq_s32(partial, int8x16_t(codes), int8x16_t(x));
}

}  // namespace
}  // namespace hotset

#include "wide_partials.hpp"
// The table comes last.
#include "table.hpp"

const hotset::Kernels hotset::kNeonKernels = hotset::kTable;
