// AVX2 with FMA and F16C. A partial is two int16 sums a lane.
#include "vector_256.hpp"

namespace hotset {
namespace {

constexpr int kPartialLimit = INT16_MAX;

HOTSET_INLINE Ints add_pairs(Ints total, Words a, Words b) {
  return total + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

HOTSET_INLINE Ints dot_bytes(Ints partial, Words codes, Words x) {
  __m256i sum = _mm256_add_epi16(__m256i(partial), _mm256_maddubs_epi16(__m256i(codes), __m256i(x)));
  asm("" : "+x"(sum));  // or the compiler regroups the sums into a tree, whose leaves spill
  return Ints(sum);
}

HOTSET_INLINE Words as_multiplier(Ints scale) { return (Words(scale) & 0xffff) | Words(scale) << 16; }

HOTSET_INLINE Ints add_partial(Ints total, Ints partial, Words multiplier) {
  return add_pairs(total, Words(partial), multiplier);
}

}  // namespace
}  // namespace hotset

#include "table.hpp"

const hotset::Kernels hotset::kAvx2Kernels = hotset::kTable;
