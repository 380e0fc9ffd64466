// The gate and up GEMVs of a decode batch's experts, with the pulls riding along in the grid's first blocks.
//
// Phase 0 computes the hits while the pulls' gate and up cross PCIe; phase 1 computes those while their down
// follows. So PCIe and compute overlap in a CUDA graph with no branches, which is much cheaper to launch.
// Defines: GATE, UP, WIDTH, ROWS, SPAN.
#include "experts.cuh"
#include "matvec.cuh"

// Bytes `begin` to `end` of each pulled expert. `host` holds the whole layer, or only the pulls in order if `staging`.
DEVICE void pull(const Jobs* jobs, const u8* host, int staging, u8* slots, u64 slot_bytes, u64 begin, u64 end,
                 int blocks) {
  constexpr int DEPTH = 4;  // loads in flight a thread
  int words = (end - begin) / 16;
  int step = blocks * MATVEC_THREADS;
  for (int p = 0; p < jobs->pulls; ++p) {
    const Job& job = jobs->jobs[jobs->hits + p];
    const uint4* from = reinterpret_cast<const uint4*>(host + (staging ? p : job.expert) * slot_bytes + begin);
    uint4* to = reinterpret_cast<uint4*>(slots + job.slot * slot_bytes + begin);
    for (int base = blockIdx.x * MATVEC_THREADS + threadIdx.x; base < words; base += DEPTH * step) {
      uint4 v[DEPTH];
#pragma unroll
      for (int d = 0; d < DEPTH; ++d)
        if (base + d * step < words) v[d] = load_fresh(from + base + d * step);
#pragma unroll
      for (int d = 0; d < DEPTH; ++d)
        if (base + d * step < words) to[base + d * step] = v[d];
    }
  }
}

KERNEL(MATVEC_THREADS)
experts_up(Jobs* jobs, int phase, u8* slots, u64 slot_bytes, u64 up_offset, u64 down_offset, int height,
           const float* gate_bias, const float* up_bias, const float* source, int top_k, float* inner, int pull_blocks,
           const u8* host, int staging, const u32* step_number, Mail* mail, u32* voided, u64 patience_ns) {
  using Gate = MatVec<GATE, WIDTH, ROWS, SPAN, PlainInput>;
  using Up = MatVec<UP, WIDTH, ROWS, SPAN, PlainInput>;
  __shared__ uint4 shared[larger<Gate::SHARED_BYTES, Up::SHARED_BYTES> / 16];

  await_turn();
  if (int(blockIdx.x) < pull_blocks) {
    if (jobs->pulls == 0) return;
    if (staging && phase == 0) await_host(&mail->staged, *step_number, jobs, voided, patience_ns);
    u64 start = now_ns();
    pull(jobs, host, staging, slots, slot_bytes, phase ? down_offset : 0, phase ? slot_bytes : down_offset,
         pull_blocks);
    __syncthreads();
    if (int(blockIdx.x) == pull_blocks - 1 && threadIdx.x == 0) mail->pcie_ns[phase] = now_ns() - start;
    return;
  }

  int blocks = (height + Gate::BLOCK_ROWS - 1) / Gate::BLOCK_ROWS;
  int block = blockIdx.x - pull_blocks;
  int index = block / (2 * blocks);
  int is_up = block / blocks % 2;
  if (index >= (phase ? jobs->pulls : jobs->hits)) return;
  const Job& job = jobs->jobs[phase ? jobs->hits + index : index];
  auto input = [&](int r) { return source + (ROWS == 1 ? 0 : job.pairs[r] / top_k) * WIDTH; };
  auto output = [&](int r, int column, float value) {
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
