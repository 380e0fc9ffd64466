// The Convolve op: a causal depthwise convolution. A thread takes one column. Grid: width / 64.
// Defines: TAPS, DILATION.
#include "runs.cuh"

KERNEL(64)
convolve(const float* source, float* target, int width, const float* weight, int accumulate, const Run* runs, int rows,
         u8* cache, u64 page_bytes) {
  constexpr int REACH = (TAPS - 1) * DILATION, STEP = 8;  // rows loaded together
  int column = min(int(blockIdx.x * 64 + threadIdx.x), width - 1);
  float taps[TAPS];
#pragma unroll
  for (int t = 0; t < TAPS; ++t) taps[t] = weight[column * TAPS + t];
  await_turn();
  if (int(blockIdx.x * 64 + threadIdx.x) >= width) return;

  for (int first = 0; first < rows; first += runs++->rows) {
    const Run run = *runs;
    const float* past = state_page(cache, page_bytes, max(run.source, 0)) + (run.replay + REACH) * width + column;
    const float* x = source + u64(first) * width + column;
    float* y = target + u64(first) * width + column;
    auto input = [&](int row) { return row >= 0 ? x[u64(row) * width] : run.source >= 0 ? past[row * width] : 0.0f; };

    float line[REACH + STEP], old[STEP];
#pragma unroll
    for (int i = 0; i < REACH; ++i) line[i] = input(i - REACH);
    for (int base = 0; base < run.rows; base += STEP) {
#pragma unroll
      for (int i = 0; i < STEP; ++i) {
        u64 offset = u64(min(base + i, run.rows - 1)) * width;
        line[REACH + i] = x[offset];
        old[i] = accumulate ? y[offset] : 0.0f;
      }
#pragma unroll
      for (int i = 0; i < STEP; ++i) {
        float sum = 0.0f;
#pragma unroll
        for (int t = 0; t < TAPS; ++t) sum = fmaf(taps[t], line[i + t * DILATION], sum);
        if (base + i < run.rows) y[u64(base + i) * width] = old[i] + silu(sum);
      }
#pragma unroll
      for (int i = 0; i < REACH; ++i) line[i] = line[i + STEP];
    }

    float* kept = state_page(cache, page_bytes, run.target) + column;
    for (int i = 0; i < REACH + run.tentative; ++i) kept[i * width] = input(run.rows - run.tentative - REACH + i);
  }
}
