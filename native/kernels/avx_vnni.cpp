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

}  // namespace
}  // namespace hotset

#include "wide_partials.hpp"
// The table comes last.
#include "table.hpp"

const hotset::Kernels hotset::kAvxVnniKernels = hotset::kTable;
