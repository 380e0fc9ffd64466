// The activation and down GEMV of a decode batch's hits and pulls. Grid: (matrix blocks, jobs).
// Defines: FORMAT, DIRECT (see `direct_job`), EARLY (matvec.cuh's; only if DIRECT), and those of experts_matvec.cuh and
// input.cuh.
#include "experts.cuh"
#include "experts_matvec.cuh"
#include "input.cuh"

#if AS_POOL
struct Activated {
  static DEVICE float activate(float gate, float up) {
    if constexpr (ACTIVATION == SITU) return pool_situ(gate, up, GLU_LIMIT, GLU_SLOPE);
    if constexpr (ACTIVATION == CLAMPED_SWIGLU) return pool_clamped_swiglu(gate, up, GLU_LIMIT, GLU_SLOPE);
    return pool_swiglu(limited_gate(gate), limited_up(up));
  }

  static DEVICE float4 load(const float* row, int k, int width, const float*, float&) {
    float4 gate = load4(row + k), up = load4(row + width + k);
    return {activate(gate.x, up.x), activate(gate.y, up.y), activate(gate.z, up.z), activate(gate.w, up.w)};
  }
};
#else
using Activated = FusedInput;
#endif

KERNEL(MATVEC_THREADS)
experts_down(const Jobs* jobs, const int* ids, const int* slot_of, const u8* first_down, u64 slot_bytes, int height,
             const float* scales, const float* bias, const float* inner, float* results) {
  using Down = ExpertMatVec<FORMAT, Activated, EARLY>;
  __shared__ uint4 shared[Down::STAGED_BYTES / 16];
  if (!EARLY) await_turn();  // `experts_up` has waited for the ids already
  const Job direct = DIRECT ? direct_job(ids, slot_of, blockIdx.y) : Job{};
  if (DIRECT ? direct.expert < 0 : int(blockIdx.y) >= jobs->hits + jobs->pulls) return await_turn();
  const Job& job = DIRECT ? direct : jobs->jobs[blockIdx.y];
  Down::run(
      reinterpret_cast<u8*>(shared), first_down + job.slot * slot_bytes, height, blockIdx.x, job.count, nullptr, 0.0f,
      [&](int r) { return inner + job.pairs[r] * 2 * WIDTH; },
      [&](int r, int column, float value) {
        if (scales) value *= scales[job.expert];
        results[job.pairs[r] * height + column] = bias ? value + bias[job.expert * height + column] : value;
      });
}
