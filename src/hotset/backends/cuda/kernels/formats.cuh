// A weight format is one function that unpacks group g of a row: its weights 32g to 32g + 31.
#pragma once
#include "common.cuh"

// weight i = scale[i / 16] * (signed byte i of codes) - offset
struct Group {
  u32 codes[8];
  float scale[2];
  float offset;
};

// For blocks aligned to two bytes only. Reads up to four bytes past the end, which allocations leave room for.
template <int WORDS>
DEVICE void load_unaligned(const u8* address, u32 (&words)[WORDS]) {
  int skew = reinterpret_cast<u64>(address) & 2;
  const u32* aligned = reinterpret_cast<const u32*>(address - skew);
#pragma unroll
  for (int i = 0; i < WORDS; ++i) words[i] = __funnelshift_r(aligned[i], aligned[i + 1], 8 * skew);
}

template <int WORDS>
DEVICE void load_aligned(const u8* address, u32 (&words)[WORDS]) {
#pragma unroll
  for (int i = 0; i < WORDS; i += 4) {
    uint4 v = *reinterpret_cast<const uint4*>(address + 4 * i);
    words[i] = v.x, words[i + 1] = v.y, words[i + 2] = v.z, words[i + 3] = v.w;
  }
}

DEVICE float load_half(const u8* address) { return half_to_float(*reinterpret_cast<const u16*>(address)); }

// Four unsigned codes below 128, each less ZERO, as signed bytes. No byte carries into the next.
template <u32 ZERO>
DEVICE u32 centred(u32 codes) {
  return (codes + (128 - ZERO) * 0x01010101u) ^ 0x80808080u;
}

template <int BLOCK, int BYTES, bool OFFSET = false, bool TWO_SCALES = false>
struct Layout {
  static constexpr bool quantised = BLOCK > 1, has_offset = OFFSET, two_scales = TWO_SCALES;
  static constexpr int block = BLOCK, block_bytes = BYTES;
};

struct F32 : Layout<1, 4> {
  static DEVICE void unpack(const u8* row, int g, float (&w)[32]) {
    u32 words[32];
    load_aligned(row + 128 * g, words);
#pragma unroll
    for (int i = 0; i < 32; ++i) w[i] = __uint_as_float(words[i]);
  }
};

template <bool BRAIN>
struct Float16 : Layout<1, 2> {
  static DEVICE void unpack(const u8* row, int g, float (&w)[32]) {
    u32 words[16];
    load_aligned(row + 64 * g, words);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      u16 bits = words[i / 2] >> (i % 2 * 16);
      w[i] = BRAIN ? __uint_as_float(u32(bits) << 16) : half_to_float(bits);
    }
  }
};
using F16 = Float16<false>;
using BF16 = Float16<true>;

struct Q8_0 : Layout<32, 34> {
  static DEVICE void unpack(const u8* row, int g, Group& out) {
    out.scale[0] = load_half(row + 34 * g);
    load_unaligned(row + 34 * g + 2, out.codes);
  }
};

struct Q4_0 : Layout<32, 18> {
  static DEVICE void unpack(const u8* row, int g, Group& out) {
    out.scale[0] = load_half(row + 18 * g);
    u32 nibbles[4];
    load_unaligned(row + 18 * g + 2, nibbles);
#pragma unroll
    for (int i = 0; i < 8; ++i) out.codes[i] = centred<8>(nibbles[i % 4] >> (i / 4 * 4) & 0x0f0f0f0fu);
  }
};

// Two halves, twelve bytes of 6-bit scales and offsets, a fifth bit for each weight if FIVE, then the nibbles.
template <bool FIVE>
struct NibbleK : Layout<256, FIVE ? 176 : 144, true> {
  static DEVICE void unpack(const u8* row, int g, Group& out) {
    const u8* block = row + g / 8 * (FIVE ? 176 : 144);
    int j = g % 8;
    u32 head[4], nibbles[8], fifth[8];
    load_aligned(block, head);
    load_aligned(block + (FIVE ? 48 : 16) + j / 2 * 32, nibbles);
    if constexpr (FIVE) load_aligned(block + 16, fifth);
    u32 a = head[1] >> (j % 4 * 8), b = head[2] >> (j % 4 * 8), c = head[3] >> (j % 4 * 8);
    out.scale[0] = half_to_float(head[0]) * (j < 4 ? a & 63 : (c & 15) | (a >> 2 & 48));
    out.offset = half_to_float(head[0] >> 16) * (j < 4 ? b & 63 : (c >> 4 & 15) | (b >> 2 & 48));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      out.codes[i] = nibbles[i] >> (j % 2 * 4) & 0x0f0f0f0fu;
      if constexpr (FIVE) out.codes[i] |= (fifth[i] >> j & 0x01010101u) << 4;
    }
  }
};
using Q4_K = NibbleK<false>;
using Q5_K = NibbleK<true>;

// 128 bytes of nibbles, 64 of top bit pairs, sixteen signed scales, one half.
struct Q6_K : Layout<256, 210, false, true> {
  static DEVICE void unpack(const u8* row, int g, Group& out) {
    const u8* block = row + g / 8 * 210;
    int j = g % 8, half = j / 4, quarter = j % 4;
    u32 low[8], high[8];
    load_unaligned(block + 64 * half + quarter % 2 * 32, low);
    load_unaligned(block + 128 + 32 * half, high);
    u16 scales = *reinterpret_cast<const u16*>(block + 192 + 2 * j);
    float d = load_half(block + 208);
    out.scale[0] = d * static_cast<signed char>(scales);
    out.scale[1] = d * static_cast<signed char>(scales >> 8);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      out.codes[i] =
          centred<32>((low[i] >> (quarter / 2 * 4) & 0x0f0f0f0fu) | (high[i] >> (2 * quarter) & 0x03030303u) << 4);
  }
};

template <class F>
DEVICE const u8* row_of(const u8* matrix, int row, int width) {
  return matrix + u64(row) * (width / F::block * F::block_bytes);
}

template <class F>
DEVICE void unpack_floats(const u8* row, int g, float (&w)[32]) {
  if constexpr (F::quantised) {
    Group group;
    F::unpack(row, g, group);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      // The code plus 128 as the low byte of 2^23: cheaper than a conversion instruction.
      u32 biased = __byte_perm(group.codes[i / 4] ^ 0x80808080u, 0x4b000000u, 0x7440 + i % 4);
      float code = __uint_as_float(biased) - 8388736.0f, scale = group.scale[F::two_scales ? i / 16 : 0];
      w[i] = F::has_offset ? fmaf(scale, code, -group.offset) : scale * code;
    }
  } else {
    F::unpack(row, g, w);
  }
}
