// GEMV for decode, of a matrix of floats. Many threads share a row, so that a small matrix still fills the GPU.
//
// A team of threads takes kSpan of the matrix's rows. Thread t of it sums values 4t to 4t + 3, then those a team's
// width further, and so on, whatever kRows and kSpan are, so the bits do not depend on them. A wide matrix's team is
// the whole block, whose threads load just the inputs that they multiply. A narrow one's inputs are staged in shared
// memory.
//
// The first weights are loaded before `await_turn`, so the kernel before this one must not write them.
#pragma once
#include "formats.cuh"

template <class F, int kWidth, int kRows, int kSpan, class In>
struct FloatMatVec {
  static constexpr bool WIDE = kWidth >= 4 * MATVEC_THREADS;
  static constexpr int TEAM = WIDE ? MATVEC_THREADS : 16;
  static constexpr int BLOCK_ROWS = MATVEC_THREADS / TEAM * kSpan;
  static constexpr int STEPS = (kWidth / 4 + TEAM - 1) / TEAM;
  // Steps whose weights, and whose inputs, fit registers.
  static constexpr int MOST = smaller < (kRows == 1 ? 80 : 48) / (kSpan * F::block_bytes), WIDE ? 10 : 16 > ;
  static constexpr int BATCHES = (STEPS + MOST - 1) / MOST, BATCH = (STEPS + BATCHES - 1) / BATCHES;

  struct Shared {
    float4 inputs[WIDE ? 1 : kRows][WIDE ? 1 : kWidth / 4];
    float sums[kRows][kSpan + 1][MATVEC_WARPS];  // each warp's; the last are of the input's squares
  };
  static constexpr int STAGED_BYTES = sizeof(Shared);

  // As MatVec::run.
  template <class Input, class Output>
  static DEVICE void run(u8* bytes, const u8* matrix, int height, int block, int count, const float* norm, float eps,
                         Input input, Output output) {
    Shared& shared = *reinterpret_cast<Shared*>(bytes);
    int member = threadIdx.x % TEAM, first = block * BLOCK_ROWS + threadIdx.x / TEAM * kSpan;
    auto column = [&](int step) { return 4 * (step * TEAM + member); };
    typename F::Four weights[BATCH][kSpan];
    auto load_weights = [&](int batch) {
#pragma unroll
      for (int s = 0; s < kSpan; ++s) {
        auto row = reinterpret_cast<const typename F::Four*>(row_of<F>(matrix, min(first + s, height - 1), kWidth));
#pragma unroll
        for (int i = 0; i < BATCH; ++i) weights[i][s] = row[min(column(batch * BATCH + i), kWidth - 4) / 4];
      }
    };
    load_weights(0);
    if (In::normed && block == 0) prefetch_floats(norm, kWidth);
    await_turn();

    float sums[kRows][kSpan] = {}, squares[kRows] = {};
    if constexpr (!WIDE) {
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        if ((r == 0 || r < count) && 4 * threadIdx.x < kWidth)
          shared.inputs[r][threadIdx.x] = In::load(input(r), 4 * threadIdx.x, kWidth, norm, squares[r]);
      __syncthreads();
    }
#pragma unroll 1
    for (int batch = 0; batch < BATCHES; ++batch) {
      if (batch) load_weights(batch);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (r > 0 && r >= count) continue;
        typename In::Loaded loaded[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH && WIDE; ++i)
          loaded[i] = In::load(input(r), min(column(batch * BATCH + i), kWidth - 4), kWidth, norm);
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          int k = column(batch * BATCH + i);
          if (kWidth % (4 * TEAM * BATCH) && k >= kWidth) break;
          float4 x = WIDE ? In::values(loaded[i], squares[r]) : shared.inputs[r][k / 4];
#pragma unroll
          for (int s = 0; s < kSpan; ++s) sums[r][s] = add_dot(sums[r][s], F::floats(weights[i][s]), x);
        }
      }
    }

#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r > 0 && r >= count) continue;
      if constexpr (In::normed) shared.sums[r][kSpan][warp_id()] = across_lanes(squares[r], Sum());
#pragma unroll
      for (int s = 0; s < kSpan; ++s) {
        sums[r][s] = across_lanes<WIDE ? 32 : TEAM>(sums[r][s], Sum());
        if (WIDE && lane_id() == 0) shared.sums[r][s][warp_id()] = sums[r][s];
      }
    }
    if (WIDE || In::normed) __syncthreads();
    auto over_warps = [&](int r, int s) {
      float total = 0.0f;
#pragma unroll
      for (int warp = 0; warp < MATVEC_WARPS; ++warp) total += shared.sums[r][s][warp];
      return total;
    };
#pragma unroll 1
    for (int cell = member; cell < count * kSpan; cell += TEAM) {
      int r = cell / kSpan, s = cell % kSpan;
      float total = WIDE ? over_warps(r, s) : 0.0f;
#pragma unroll
      for (int i = 0; i < kRows * kSpan && !WIDE; ++i) total = i == cell ? sums[i / kSpan][i % kSpan] : total;
      if (In::normed) total *= inverse_rms(over_warps(r, kSpan), kWidth, eps);
      if (first + s < height) output(r, first + s, total);
    }
  }
};
