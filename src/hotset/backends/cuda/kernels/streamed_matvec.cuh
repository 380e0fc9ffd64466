// MatVec for one input row, to the same bits, with a quantised matrix streamed through shared memory.
//
// A few blocks share the matrix out, so each stages the input once for many rows. A warp takes two rows at a time, 32
// groups a step, and has the next kStages steps' weights on their way into a ring of its own. So no load waits for a
// register or for arithmetic, and all are whole and aligned, whatever the format.
//
// The first stages are copied before `await_turn`, so the kernel before this one must not write them.
// Defines: SHARED_BYTES, which holds the rings. lowering/streaming.py sizes them.
#pragma once
#include "matvec.cuh"

template <class F, int kWidth, class In, int kWarps, int kStages>
struct StreamedMatVec {
  static constexpr int SPAN_ROWS = 2;
  using Base = MatVec<F, kWidth, 1, SPAN_ROWS, In>;
  static constexpr int GROUPS = Base::GROUPS, STEPS = (GROUPS + 31) / 32, STAGED_BYTES = Base::STAGED_BYTES;
  static constexpr int ROW_BYTES = kWidth / F::block * F::block_bytes, STEP_BYTES = 1024 / F::block * F::block_bytes;
  static constexpr bool ALIGNED = ROW_BYTES % 16 == 0 && STEP_BYTES % 16 == 0;
  // In uint4s: a row's step, with room for a start that is not aligned and for `load_unaligned` to read past the end.
  static constexpr int SLOT = STEP_BYTES / 16 + 3;
  static_assert(GROUPS <= Base::TILE && 16 * kWarps * kStages * SPAN_ROWS * SLOT <= SHARED_BYTES);

  // Where a warp is in its rows, and the stage of its ring that belongs to that step.
  struct Cursor {
    int first, step = 0, stage = 0;

    DEVICE void advance(int stride) {
      if (++step == STEPS) step = 0, first += stride;
      if (++stage == kStages) stage = 0;
    }
  };

  // This is `block` of the `blocks` that share the matrix. Hands each result to output(0, matrix row, value).
  template <class Output>
  static DEVICE void run(u8* staged, const u8* matrix, int height, int block, int blocks, const float* input,
                         const float* norm, float eps, Output output) {
    DYNAMIC_SHARED(rings);
    // Neighbouring rows go to different blocks, so that the last of them are spread over all.
    const int start = (warp_id() * blocks + block) * SPAN_ROWS, stride = kWarps * blocks * SPAN_ROWS;
    auto slot = [&](Cursor at, int s) { return rings + ((warp_id() * kStages + at.stage) * SPAN_ROWS + s) * SLOT; };
    auto source = [&](Cursor at, int s) {
      return row_of<F>(matrix, min(at.first + s, height - 1), kWidth) + at.step * STEP_BYTES;
    };
    auto skew_of = [](const u8* address) { return ALIGNED ? 0 : int(reinterpret_cast<u64>(address) & 15); };

    Cursor ahead{start};
    auto fetch = [&] {
      int bytes = ahead.first < height ? min(STEP_BYTES, ROW_BYTES - ahead.step * STEP_BYTES) : -16;
#pragma unroll
      for (int s = 0; s < SPAN_ROWS; ++s) {
        const u8* from = source(ahead, s);
        int skew = skew_of(from);
#pragma unroll
        for (int i = 0; 16 * i < STEP_BYTES + (ALIGNED ? 0 : 15); i += 32)
          if (int word = i + lane_id(); 16 * word < skew + bytes)
            start_copy(slot(ahead, s) + word, reinterpret_cast<const uint4*>(from - skew) + word);
      }
      close_copies();
      ahead.advance(stride);
    };
    for (int stage = 0; stage < kStages; ++stage) fetch();
    if (In::normed && block == 0) prefetch_floats(norm, kWidth);
    await_turn();

    // Squares are added up by as many threads as in MatVec, and so in its order.
    constexpr int STAGERS = In::normed ? MATVEC_THREADS : 32 * kWarps;
    float* warp_squares = reinterpret_cast<float*>(staged + Base::ROW_BYTES);
    if (threadIdx.x < STAGERS) {
      float squares = 0.0f;
      Base::template stage_tile<STAGERS>(staged, input, 0, norm, squares);
      Base::keep_squares(warp_squares, squares);
    }
    __syncthreads();
    const float factor = Base::norm_factor(warp_squares, eps);

    for (Cursor at{start}; at.first < height;) {
      const int first = at.first;
      float sums[SPAN_ROWS] = {};
#pragma unroll 1
      for (int step = 0; step < STEPS; ++step, at.advance(stride)) {
        await_copies_but<kStages - 1>();
        __syncwarp();
        if (int g = 32 * step + lane_id(); GROUPS % 32 == 0 || g < GROUPS) {
#pragma unroll
          for (int s = 0; s < SPAN_ROWS; ++s) {
            Group weights;
            F::unpack(reinterpret_cast<const u8*>(slot(at, s)) + skew_of(source(at, s)), lane_id(), weights);
            sums[s] = Base::add_group(sums[s], weights, staged, g);
          }
        }
        __syncwarp();  // every lane has read the stage that is filled next
        fetch();
      }
      float mine = Base::own_total(sums);
      if (lane_id() < SPAN_ROWS && first + lane_id() < height) output(0, first + lane_id(), mine * factor);
    }
  }
};
