// The gate and up GEMVs of a decode batch's experts.
//
// Phase 0 computes the hits. Its first blocks meanwhile help to bring the pulls over, and it ends only when those and
// the layer's guesses have landed. Phase 1 computes the pulls.
// Defines: GATE, UP, DIRECT (see `direct_job`), and those of experts_matvec.cuh.
#include "experts.cuh"
#include "experts_matvec.cuh"
#include "link.cuh"

// A count of blocks lets the assembler spend registers on starting loads early. 0 leaves it the choice.
KERNEL(MATVEC_THREADS, DIRECT && !AS_POOL ? 3 : 0)
experts_up(Jobs* jobs, const int* ids, const int* slot_of, int experts, int phase, const u8* slots, u64 slot_bytes,
           u64 up_offset, int height, const float* gate_scales, const float* up_scales, const float* gate_bias,
           const float* up_bias, const float* source, int top_k, float* inner, int pull_blocks, Link* link,
           int guess_queue, int staging, const u32* step_number, Mail* mail, u32* voided, u64 patience_ns) {
  using Gate = ExpertMatVec<GATE, PlainInput>;
  using Up = ExpertMatVec<UP, PlainInput>;
  __shared__ uint4 shared[larger<Gate::STAGED_BYTES, Up::STAGED_BYTES> / 16];

  if (DIRECT && 16 * int(threadIdx.x) < experts) prefetch(slot_of + 16 * threadIdx.x);
  await_turn();
  if (!DIRECT && int(blockIdx.x) < pull_blocks) {
    int queue = staging ? STAGED_QUEUE : PULL_QUEUE;
    bool watches = blockIdx.x == 0 && threadIdx.x == 0;
    if (jobs->queued && staging) {
      await_host(&mail->staged, *step_number, jobs, voided, patience_ns);
      if (watches) link->queues[queue].posted_ns = now_ns();
    }
    if (jobs->queued) drain(link, queue);
    if (blockIdx.x == 0) __syncthreads();  // so that the watcher waits for none of its own block
    if (watches && jobs->started) await_landing(link, guess_queue, &mail->pcie_ns[0], &mail->pcie_ended[0]);
    if (watches && jobs->queued) await_landing(link, queue, &mail->pcie_ns[1], &mail->pcie_ended[1]);
    return;
  }

  int blocks = (height + Gate::BLOCK_ROWS - 1) / Gate::BLOCK_ROWS;
  int block = blockIdx.x - pull_blocks;
  int index = block / (2 * blocks);
  int is_up = block / blocks % 2;
  const Job direct = DIRECT ? direct_job(ids, slot_of, index) : Job{};
  if (DIRECT ? direct.expert < 0 : index >= (phase ? jobs->pulls : jobs->hits)) return;
  const Job& job = DIRECT ? direct : jobs->jobs[phase ? jobs->hits + index : index];
  auto input = [&](int r) { return source + (ROWS == 1 ? 0 : job.pairs[r] / top_k) * WIDTH; };
  auto output = [&](int r, int column, float value) {
    if (const float* scales = is_up ? up_scales : gate_scales) value *= scales[job.expert];
    if (gate_bias) value += (is_up ? up_bias : gate_bias)[job.expert * height + column];
    inner[(2 * job.pairs[r] + is_up) * height + column] = value;
  };
  auto run = [&](auto product) {
    product.run(reinterpret_cast<u8*>(shared), slots + job.slot * slot_bytes + (is_up ? up_offset : 0), height,
                block % blocks, job.count, nullptr, 0.0f, input, output);
  };
  if (!same<GATE, UP> && is_up) {
    run(Up());
  } else {
    run(Gate());
  }
}
