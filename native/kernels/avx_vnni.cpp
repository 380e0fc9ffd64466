// AVX2 with the 256-bit byte dot product.
#include "vector_256.hpp"

namespace hotset {
namespace {

HOTSET_INLINE Ints add_pairs(Ints total, Words a, Words b) {
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(total), __m256i(a), __m256i(b)));
}

HOTSET_INLINE Ints dot_bytes(Ints partial, Words codes, Words x) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(partial), __m256i(codes), __m256i(x)));
}

// On the Intel cores that have this set, loads and blends beat the inserts of avx2.cpp.
HOTSET_INLINE void gather(const uint32_t* table, const uint32_t* pairs, Words& lower, Words& upper) {
  const auto eight = [&](int which) HOTSET_LAMBDA {
    const auto all = [&](int lane) HOTSET_LAMBDA {
      return _mm256_set1_epi32(table[load<uint16_t>(reinterpret_cast<const char*>(pairs + lane) + 2 * which)]);
    };
    const auto two = [&](int lane) HOTSET_LAMBDA { return _mm256_blend_epi32(all(lane), all(lane + 1), 0xaa); };
    const auto four = [&](int lane) HOTSET_LAMBDA { return _mm256_blend_epi32(two(lane), two(lane + 2), 0xcc); };
    return Words(_mm256_blend_epi32(four(0), four(4), 0xf0));
  };
  lower = eight(0), upper = eight(1);
}

}  // namespace
}  // namespace hotset

#include "wide_partials.hpp"
// The table comes last.
#include "table.hpp"

const hotset::Kernels hotset::kAvxVnniKernels = hotset::kTable;
