// The recurrence of the DeltaRule op (Gated DeltaNet) for a few rows; delta_gate finishes it.
// Grid: (HEAD_DIM / 16, value heads). Defines: those of delta.cuh. `b` and `a` point at the first row's.
#include "delta.cuh"

KERNEL(128)
delta_rule(const float* qkv, const float* b, int b_stride, const float* a, int a_stride, int logged, float* target,
           int n_k_heads, int grouped, const float* ssm_a, const float* dt_bias, const Run* runs, int rows, u8* cache,
           u64 page_bytes) {
  int head = blockIdx.y;
  int n_v_heads = gridDim.y;
  int key_head = grouped ? head / (n_v_heads / n_k_heads) : head % n_k_heads;
  int column = blockIdx.x * 16 + threadIdx.x / 8;
  int part = threadIdx.x % 8 * 4;
  int own = (head * HEAD_DIM + column) * HEAD_DIM + part;
  int log_start = n_v_heads * HEAD_DIM * HEAD_DIM;
  float rate = ssm_a[head], shift = dt_bias[head];
  if (runs->source >= 0)
    for (int i = 0; i < FOURS; ++i) prefetch(state_page(cache, page_bytes, runs->source) + own + 32 * i);
  await_turn();

  for (int first = 0; first < rows; first += runs++->rows) {
    const Run run = *runs;
    const float* past = state_page(cache, page_bytes, max(run.source, 0));
    float* kept = state_page(cache, page_bytes, run.target);
    const RunInputs inputs = {qkv,      b,        a,      past + log_start, run.replay, first,
                              b_stride, a_stride, logged, n_k_heads,        n_v_heads};

    Eighth state;
#pragma unroll
    for (int i = 0; i < FOURS; ++i) state[i] = run.source >= 0 ? load4(past + own + 32 * i) : float4{};
    RowInput next = inputs.load(-run.replay, head, key_head, column);
    for (int row = -run.replay;; ++row) {
      if (row == run.rows - run.tentative)
#pragma unroll
        for (int i = 0; i < FOURS; ++i) store4(kept + own + 32 * i, state[i]);
      if (row == run.rows) break;
      const RowInput now = next;
      next = inputs.load(min(row + 1, run.rows - 1), head, key_head, column);
      decay_channels(state, now.decays);
      RowScalars scalars = scalars_of(now, rate, shift);
      add_key(state, now.k, scalars.decay, scalars.change(across_lanes<8>(partial_dot(now.k, state), Sum()), now.v));
      float result = across_lanes<8>(partial_dot(now.q, state), Sum()) * scalars.q_scale;
      if (row >= 0 && part == 0) target[(u64(first + row) * n_v_heads + head) * HEAD_DIM + column] = result;
    }
    inputs.log_tentative(run, kept + log_start);
  }
}
