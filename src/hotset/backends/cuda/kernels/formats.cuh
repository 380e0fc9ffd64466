// Every weight format, and any of them as floats.
#pragma once
#include "codebook_formats.cuh"
#include "linear_formats.cuh"

// A format of floats also has `Four`, which holds four neighbouring weights as they are stored.
struct F32 : Layout<1, 4> {
  using Four = float4;
  static DEVICE float4 floats(Four four) { return four; }

  static DEVICE void unpack(const u8* row, int g, float (&w)[32]) {
    u32 words[32];
    load_aligned(row + 128 * g, words);
#pragma unroll
    for (int i = 0; i < 32; ++i) w[i] = __uint_as_float(words[i]);
  }
};

template <bool BRAIN>
struct Float16 : Layout<1, 2> {
  using Four = uint2;
  static DEVICE float4 floats(Four four) {
    if constexpr (!BRAIN) return floats_of(four);
    return {__uint_as_float(four.x << 16), __uint_as_float(four.x & 0xffff0000u), __uint_as_float(four.y << 16),
            __uint_as_float(four.y & 0xffff0000u)};
  }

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

struct F8_E4M3 : Layout<1, 1> {
  static DEVICE float value(u32 code) {
    return (code & 127) == 127 ? __uint_as_float(0x7fffffffu) : 256 * e4m3_as_half(code);
  }

  using Four = u32;
  static DEVICE float4 floats(Four four) {
    return {value(byte_of(four, 0)), value(byte_of(four, 1)), value(byte_of(four, 2)), value(byte_of(four, 3))};
  }

  static DEVICE void unpack(const u8* row, int g, float (&w)[32]) {
    u32 words[8];
    load_aligned(row + 32 * g, words);
#pragma unroll
    for (int i = 0; i < 32; ++i) w[i] = value(byte_of(words[i / 4], i % 4));
  }
};

template <class F>
DEVICE const u8* row_of(const u8* matrix, int row, int width) {
  return matrix + u64(row) * (width / F::block * F::block_bytes);
}

// By way of the code plus 128 as the low byte of 2^23, which is cheaper than a conversion instruction.
DEVICE float code_of(const Group& group, int i) {
  return __uint_as_float(__byte_perm(group.codes[i / 4] ^ 0x80808080u, 0x4b000000u, 0x7440 + i % 4)) - 8388736.0f;
}

template <class F>
DEVICE void unpack_floats(const u8* row, int g, float (&w)[32]) {
  if constexpr (F::quantised) {
    Group group;
    F::unpack(row, g, group);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      float code = code_of(group, i), scale = group.scale[F::two_scales * (i / 16)];
      w[i] = F::has_offset ? fmaf(scale, code, -group.offset[F::two_scales * (i / 16)]) : scale * code;
    }
  } else {
    F::unpack(row, g, w);
  }
}
