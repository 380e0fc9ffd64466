#include "system/isa.hpp"

#include <stdexcept>
#include <utility>

#ifdef HOTSET_X86
#include <cpuid.h>
#endif
#ifdef HOTSET_NEON
#include <sys/auxv.h>
#endif

namespace hotset {
namespace {

#ifdef HOTSET_X86
struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;  // zero where the CPU has no such leaf
  Leaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

bool has(unsigned word, unsigned bits) { return (word & bits) == bits; }

// The registers that the operating system saves on a switch of threads.
unsigned saved_state() {
  unsigned low = 0, high = 0;
  if (has(Leaf(1, 0).ecx, bit_OSXSAVE)) asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

// The AVX-512 kernels with AVX2's grid formats, which take the same inputs and give the same bits. AVX-512's own need
// VBMI and GFNI, which Cascade Lake lacks.
const Kernels& avx512_without_vbmi() {
  static Kernels kernels = kAvx512VnniKernels;
  static std::vector formats(kernels.formats, kernels.formats + kernels.format_count);
  for (int i = 0; i < kernels.format_count; ++i) {
    if (formats[i].book >= Book::kFirstGrid) formats[i] = kAvx2Kernels.formats[i];
  }
  kernels.formats = formats.data();
  return kernels;
}
#endif

using Table = std::vector<std::pair<std::string, const Kernels*>>;

Table detect() {
  Table found{{"portable", &kPortableKernels}};
#ifdef HOTSET_X86
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xe6;
  const Leaf extended(7, 0);
  if (!has(saved_state(), kYmmState) || !has(Leaf(1, 0).ecx, bit_AVX | bit_FMA | bit_F16C) ||
      !has(extended.ebx, bit_AVX2)) {
    return found;
  }
  found.emplace_back("avx2", &kAvx2Kernels);
#ifdef HOTSET_AVX_VNNI
  constexpr unsigned kAvxVnni = 1 << 4;  // some compilers' bit_AVXVNNI is wrong
  if (extended.eax >= 1 && has(Leaf(7, 1).eax, kAvxVnni)) found.emplace_back("avx-vnni", &kAvxVnniKernels);
#endif
  if (has(saved_state(), kZmmState) && has(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) &&
      has(extended.ecx, bit_AVX512VNNI)) {
    found.emplace_back("avx512-vnni",
                       has(extended.ecx, bit_AVX512VBMI | bit_GFNI) ? &kAvx512VnniKernels : &avx512_without_vbmi());
  }
#endif
#ifdef HOTSET_NEON
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.emplace_back("neon", &kNeonKernels);
#endif
  return found;
}

const Table& table() {
  static const Table found = detect();
  return found;
}

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const auto& [name, kernels] : table()) names.push_back(name);
  return names;
}

const Kernels& kernels_for(const std::string& isa) {
  for (const auto& [name, kernels] : table()) {
    if (name == isa) return *kernels;
  }
  throw std::invalid_argument("the instruction set " + isa + " is not available");
}

}  // namespace hotset
