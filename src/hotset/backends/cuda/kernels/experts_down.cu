// The activation and down GEMV of a decode batch's hits and pulls. Grid: (matrix blocks, jobs).
// Defines: FORMAT, WIDTH, ROWS, SPAN, and those of input.cuh.
#include "experts.cuh"
#include "input.cuh"
#include "matvec.cuh"

KERNEL(MATVEC_THREADS)
experts_down(const Jobs* jobs, const u8* first_down, u64 slot_bytes, int height, const float* bias, const float* inner,
             float* results) {
  using Down = MatVec<FORMAT, WIDTH, ROWS, SPAN, FusedInput>;
  __shared__ uint4 shared[Down::SHARED_BYTES / 16];
  await_turn();
  if (int(blockIdx.y) >= jobs->hits + jobs->pulls) return;
  const Job& job = jobs->jobs[blockIdx.y];
  Down::run(
      reinterpret_cast<u8*>(shared), first_down + job.slot * slot_bytes, height, blockIdx.x, job.count, nullptr, 0.0f,
      [&](int r) { return inner + job.pairs[r] * 2 * WIDTH; },
      [&](int r, int column, float value) {
        results[job.pairs[r] * height + column] = bias ? value + bias[job.expert * height + column] : value;
      });
}
