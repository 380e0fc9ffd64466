// The recurrence of the DeltaRule op; delta_gate finishes it. Grid: (WIDTH / 16, value heads). Defines: WIDTH.
//
// The columns of a head's state never meet, so eight lanes keep one in registers, and a slot has it as [column][key].
#include "runs.cuh"

constexpr int FOURS = WIDTH / 32;

// A lane's part of one row.
struct Step {
  float4 q[FOURS], k[FOURS];
  float v, b, a;
};

KERNEL(128)
delta_rule(const float* qkv, const float* gates, float* target, int keys, const float* rates, const float* shifts,
           const Run* runs, int rows, u8* store, u64 slot_bytes) {
  int head = blockIdx.y, heads = gridDim.y, column = blockIdx.x * 16 + threadIdx.x / 8, part = threadIdx.x % 8 * 4;
  int qkv_width = (2 * keys + heads) * WIDTH, gates_width = heads * (WIDTH + 2), logged = qkv_width + 2 * heads;
  int own = (head * WIDTH + column) * WIDTH + part, log_start = heads * WIDTH * WIDTH;
  float rate = rates[head], shift = shifts[head];
  if (runs->source >= 0)
    for (int i = 0; i < FOURS; ++i) prefetch(state_slot(store, slot_bytes, runs->source) + own + 32 * i);
  await_turn();

  for (int first = 0; first < rows; first += runs++->rows) {
    const Run run = *runs;
    const float* past = state_slot(store, slot_bytes, max(run.source, 0));
    float* kept = state_slot(store, slot_bytes, run.target);
    // Rows before 0 are those replayed from the slot.
    auto vectors = [&](int row) {
      return row < 0 ? past + log_start + (run.replay + row) * logged : qkv + u64(first + row) * qkv_width;
    };
    auto numbers = [&](int row) {
      return row < 0 ? vectors(row) + qkv_width : gates + u64(first + row) * gates_width + heads * WIDTH;
    };
    auto load = [&](int row) {
      Step step;
      const float* q = vectors(row) + head % keys * WIDTH + part;
#pragma unroll
      for (int i = 0; i < FOURS; ++i) step.q[i] = load4(q + 32 * i), step.k[i] = load4(q + keys * WIDTH + 32 * i);
      step.v = vectors(row)[(2 * keys + head) * WIDTH + column];
      step.b = numbers(row)[head], step.a = numbers(row)[heads + head];
      return step;
    };
    auto dot = [](const float4(&x)[FOURS], const float4(&y)[FOURS]) {
      float sum = 0.0f;
#pragma unroll
      for (int i = 0; i < FOURS; ++i) sum += add_dot(0.0f, x[i], y[i]);
      return across_lanes<8>(sum, Sum());
    };

    float4 state[FOURS];
#pragma unroll
    for (int i = 0; i < FOURS; ++i) state[i] = run.source >= 0 ? load4(past + own + 32 * i) : float4{};
    int settled = run.rows - run.tentative;
    Step next = load(-run.replay);
    for (int row = -run.replay;; ++row) {
      if (row == settled)
#pragma unroll
        for (int i = 0; i < FOURS; ++i) store4(kept + own + 32 * i, state[i]);
      if (row == run.rows) break;
      const Step now = next;
      next = load(min(row + 1, run.rows - 1));
      float a = now.a + shift, decay = expf(rate * (fmaxf(a, 0.0f) + log1pf(expf(-fabsf(a)))));
      float q_scale = 1.0f / sqrtf((dot(now.q, now.q) + 1e-6f) * WIDTH),
            k_scale = 1.0f / sqrtf(dot(now.k, now.k) + 1e-6f);
      float change = sigmoid(now.b) * k_scale * fmaf(-decay * k_scale, dot(now.k, state), now.v);
#pragma unroll
      for (int i = 0; i < FOURS; ++i) state[i] = add_scaled(scaled(state[i], decay), now.k[i], change);
      float result = dot(now.q, state) * q_scale;
      if (row >= 0 && part == 0) target[(u64(first + row) * heads + head) * WIDTH + column] = result;
    }

    int thread = (head * gridDim.x + blockIdx.x) * 128 + threadIdx.x;
    for (int row = 0; row < run.tentative; ++row)
      for (int i = thread; i < logged; i += heads * gridDim.x * 128)
        kept[log_start + row * logged + i] =
            i < qkv_width ? vectors(settled + row)[i] : numbers(settled + row)[i - qkv_width];
  }
}
