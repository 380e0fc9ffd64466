// GEMV for decode: a matrix times up to kRows input rows. Each weight is unpacked once for all of them.
//
// A block stages the inputs in shared memory, as int8 in groups of 32 if kInt8, and each warp takes kSpan of the
// matrix's rows. Lane l sums groups l, l + 32, ... in that order whatever kRows and kSpan are, so the bits do not
// depend on them.
//
// The first kEarly of a lane's groups are unpacked into registers before `await_turn`, so the kernel before this one
// must not write them.
#pragma once
#include "formats.cuh"

// An input that is loaded as it is. FusedInput, in input.cuh, is the other kind.
struct PlainInput {
  static constexpr bool normed = false;
  using Loaded = float4;

  static DEVICE Loaded load(const float* row, int k, int, const float*) { return load4(row + k); }
  static DEVICE float4 values(Loaded loaded, float&) { return loaded; }
  static DEVICE float4 load(const float* row, int k, int, const float*, float&) { return load4(row + k); }
};

// One group of a matrix's row.
template <bool kInt8>
struct Unpacked {
  using Type = Group;
};
template <>
struct Unpacked<false> {
  using Type = float[32];
};

template <class F, int kWidth, int kRows, int kSpan, class In, bool kInt8 = F::quantised, int kEarly = 0>
struct MatVec {
  static constexpr int GROUPS = kWidth / 32;
  static constexpr int BLOCK_ROWS = MATVEC_WARPS * kSpan;
  static constexpr int CAPACITY = 40960 / (kRows * (kInt8 ? 40 : 144)) / 32 * 32;
  static constexpr int ALL = (GROUPS + 31) / 32 * 32;
  static constexpr int TILE = ALL < CAPACITY ? ALL : CAPACITY;  // groups staged at a time

  struct Int8Row {
    uint4 codes[2][TILE];  // a group's halves lie apart, so that lanes read neighbouring words
    float2 scale_and_sum[TILE];
  };
  struct FloatRow {
    float4 values[TILE][9];  // the ninth keeps lanes on different banks
  };
  using Weights = typename Unpacked<kInt8>::Type;
  static_assert(32 * kEarly <= TILE);
  static constexpr int ROW_BYTES = kInt8 ? sizeof(Int8Row) : sizeof(FloatRow);
  static constexpr int STAGED_BYTES = kRows * (ROW_BYTES + 4 * MATVEC_WARPS);

  // Eight neighbouring lanes hold one group, four values each.
  static DEVICE void stage(u8* staged, int g, float4 v, bool wanted) {
    int part = threadIdx.x % 8;
    if constexpr (kInt8) {
      Int8Row& row = *reinterpret_cast<Int8Row*>(staged);
      float top = across_lanes<8>(largest(v), Max());
      v = scaled(v, top > 1e-30f ? 127.0f * quick_inverse(top) : 0.0f);
      u32 codes = (__float2int_rn(v.x) & 255) | (__float2int_rn(v.y) & 255) << 8 | (__float2int_rn(v.z) & 255) << 16 |
                  u32(__float2int_rn(v.w)) << 24;
      if (wanted) reinterpret_cast<u32*>(&row.codes[part / 4][g])[part % 4] = codes;
      int sum = F::has_offset ? across_lanes<8>(dot4(codes, 0x01010101u, 0), Sum()) : 0;
      if (wanted && part == 0) row.scale_and_sum[g] = {top * (1.0f / 127), float(sum)};
    } else if (wanted) {
      reinterpret_cast<FloatRow*>(staged)->values[g][part] = v;
    }
  }

  // One input's groups from `base` on. A thread starts several loads before it waits for any.
  template <int kThreads>
  static DEVICE void stage_tile(u8* staged, const float* row, int base, const float* norm, float& squares) {
    constexpr int STEP = kThreads / 8, STEPS = (TILE + STEP - 1) / STEP;
    constexpr int BATCHES = (STEPS + 4) / 5, BATCH = (STEPS + BATCHES - 1) / BATCHES;
#pragma unroll 1
    for (int batch = 0; batch < BATCHES; ++batch) {
      int first = batch * BATCH * STEP + threadIdx.x / 8;
      auto column = [&](int i) { return 32 * (base + first + i * STEP) + lane_id() % 8 * 4; };
      auto inside = [&](int i) { return TILE % (BATCH * STEP) == 0 || first + i * STEP < TILE; };
      typename In::Loaded loaded[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) loaded[i] = In::load(row, min(column(i), kWidth - 4), kWidth, norm);
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        float with = squares;
        float4 v = In::values(loaded[i], with);
        if (inside(i) && column(i) < kWidth) squares = with;
        int g = first + i * STEP;  // what lies past the width is never read
        stage(staged, g, v, inside(i));
      }
    }
  }

  // If the input is normed, each of MATVEC_WARPS warps leaves the sum of its squares, for `norm_factor`.
  static DEVICE void keep_squares(float* by_warp, float squares) {
    if constexpr (In::normed) {
      float total = across_lanes(squares, Sum());
      if (lane_id() == 0) by_warp[warp_id()] = total;
    }
  }

  static DEVICE float norm_factor(const float* by_warp, float eps) {
    if constexpr (!In::normed) return 1.0f;
    return inverse_rms(across_lanes<MATVEC_WARPS>(by_warp[lane_id() % MATVEC_WARPS], Sum()), kWidth, eps);
  }

  // Gives lane s the warp's total of `sums[s]`.
  static DEVICE float own_total(const float (&sums)[kSpan]) {
    float mine = 0.0f;
#pragma unroll
    for (int s = 0; s < kSpan; ++s) {
      float total = across_lanes(sums[s], Sum());
      if (lane_id() == s) mine = total;
    }
    return mine;
  }

  static DEVICE float add_group(float sum, const Group& w, const u8* staged, int g) {
    const Int8Row& row = *reinterpret_cast<const Int8Row*>(staged);
    uint4 a = row.codes[0][g], b = row.codes[1][g];
    float2 x = row.scale_and_sum[g];
    int low = dot4(w.codes[0], a.x, dot4(w.codes[1], a.y, dot4(w.codes[2], a.z, dot4(w.codes[3], a.w, 0))));
    int high = dot4(w.codes[4], b.x, dot4(w.codes[5], b.y, dot4(w.codes[6], b.z, dot4(w.codes[7], b.w, 0))));
    float dot = F::two_scales ? fmaf(w.scale[0], low, w.scale[1] * high) : w.scale[0] * (low + high);
    if constexpr (F::has_offset && F::two_scales) {
      constexpr u32 ONES = 0x01010101u;
      float first = dot4(ONES, a.x, dot4(ONES, a.y, dot4(ONES, a.z, dot4(ONES, a.w, 0))));
      dot = fmaf(-w.offset[0], first, fmaf(-w.offset[1], x.y - first, dot));
    } else if constexpr (F::has_offset) {
      dot = fmaf(-w.offset[0], x.y, dot);
    }
    return fmaf(dot, x.x, sum);
  }

  static DEVICE float add_group(float sum, const float (&w)[32], const u8* staged, int g) {
    const float4* x = reinterpret_cast<const FloatRow*>(staged)->values[g];
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = add_dot(sum, {w[4 * i], w[4 * i + 1], w[4 * i + 2], w[4 * i + 3]}, x[i]);
    return sum;
  }

  // Group g of the kSpan rows from `first` on.
  static DEVICE void unpack(Weights (&w)[kSpan], const u8* matrix, int height, int first, int g) {
#pragma unroll
    for (int s = 0; s < kSpan; ++s) {
      const u8* row = row_of<F>(matrix, min(first + s, height - 1), kWidth);
      if constexpr (kInt8) {
        F::unpack(row, g, w[s]);
      } else {
        unpack_floats<F>(row, g, w[s]);
      }
    }
  }

  static DEVICE void add_groups(float (&sums)[kRows][kSpan], const Weights (&w)[kSpan], const u8* shared, int g,
                                int count) {
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      if (r == 0 || r < count)
#pragma unroll
        for (int s = 0; s < kSpan; ++s) sums[r][s] = add_group(sums[r][s], w[s], shared + r * ROW_BYTES, g);
  }

  // Rows `block` * BLOCK_ROWS onwards of a matrix of `height` rows, for inputs input(0) to input(count - 1).
  // Hands each result to output(input index, matrix row, value).
  template <class Input, class Output>
  static DEVICE void run(u8* shared, const u8* matrix, int height, int block, int count, const float* norm, float eps,
                         Input input, Output output) {
    int first = block * BLOCK_ROWS + warp_id() * kSpan;
    // Start the weights on their way from memory while the inputs are staged.
    if constexpr (32 * kEarly < GROUPS) {
      const u8* end = row_of<F>(matrix, min(first + kSpan, height), kWidth);
      for (const u8* line = row_of<F>(matrix, first, kWidth) + 64 * lane_id(); line < end; line += 64 * 32)
        prefetch(line);
    }
    if (In::normed && block == 0) prefetch_floats(norm, kWidth);
    Weights early[kEarly ? kEarly : 1][kSpan];
#pragma unroll
    for (int i = 0; i < kEarly; ++i) unpack(early[i], matrix, height, first, min(32 * i + lane_id(), GROUPS - 1));
    await_turn();

    float sums[kRows][kSpan] = {};
    float squares[kRows] = {};
    float* warp_squares = reinterpret_cast<float*>(shared + kRows * ROW_BYTES);  // [kRows][MATVEC_WARPS]
    for (int base = 0; base < GROUPS; base += TILE) {
      if (base) __syncthreads();
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (r > 0 && r >= count) continue;
        stage_tile<MATVEC_THREADS>(shared + r * ROW_BYTES, input(r), base, norm, squares[r]);
        if (base + TILE >= GROUPS) keep_squares(warp_squares + r * MATVEC_WARPS, squares[r]);
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kEarly; ++i)
        if (base == 0 && 32 * i + lane_id() < GROUPS) add_groups(sums, early[i], shared, 32 * i + lane_id(), count);
#pragma unroll(kInt8&& kRows == 1 && kSpan < 4 ? 4 / kSpan : 1)
      for (int step = base ? 0 : 32 * kEarly; step < TILE; step += 32) {
        int g = step + lane_id();
        if (GROUPS % TILE != 0 && base + g >= GROUPS) break;
        Weights w[kSpan];
        unpack(w, matrix, height, first, base + g);
        add_groups(sums, w, shared, g, count);
      }
    }

#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r > 0 && r >= count) continue;
      float factor = norm_factor(warp_squares + r * MATVEC_WARPS, eps), mine = own_total(sums[r]);
      if (lane_id() < kSpan && first + lane_id() < height) output(r, first + lane_id(), mine * factor);
    }
  }
};

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;
