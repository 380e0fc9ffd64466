// Vector types, as the compiler's own, so that arithmetic, shifts and comparisons need no wrappers.
//
// An instruction set's .cpp file includes its vector layer and then table.hpp. All of that lies in an unnamed
// namespace and calls no inline function of the standard library: the linker keeps one copy of such a function for the
// whole module, and might keep the one with instructions that this CPU lacks.
//
// A vector layer defines kLanes, the types Floats, Ints and Words of that many lanes, and:
//   kInputsAtOnce                  activation rows whose sums fit in registers beside a tile's
//   multiply_add(a, b, c)          a * b + c, rounded the same way every time
//   load_halves, store_halves      kLanes f16 values in memory
//   load_shorts, load_bytes        kLanes uint16 or uint8 values
//   low_halves(words)              the f16 in the low half of each lane
//   store_bytes(out, ints)         each lane as an int8
//   any(mask)
//   load_columns(first, stride)    16 bytes from each of kLanes rows, as four Words with one row a lane
//   look_up(table, indices)        for each byte below 16, that byte of those that as_table was given
//   gather(table, pairs, a, b)     by each half of pairs[lane]; or HOTSET_BYTE_PERMUTES and what grids.hpp then needs
//   add_pairs(total, a, b)         adds each lane's dot product of two pairs of int16
//   dot_bytes(partial, codes, x)   adds each lane's dot product of four codes and four signed bytes
//   kSignedCodes                   whether those codes are signed too
//   kPartialLimit                  what a partial may reach, counting two of those products a call
//   add_partial(total, partial, m) total + partial * scale, where m = as_multiplier(scale)
#pragma once

#include <cstddef>
#include <cstdint>

#define HOTSET_INLINE inline __attribute__((always_inline))
#define HOTSET_LAMBDA __attribute__((always_inline))
#define HOTSET_UNROLL _Pragma("GCC unroll 16")

namespace hotset {
namespace {

template <class T, int Lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T, int Lanes>
using Vector = typename VectorOf<T, Lanes>::Type;

template <class T>
HOTSET_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
HOTSET_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

}  // namespace
}  // namespace hotset
