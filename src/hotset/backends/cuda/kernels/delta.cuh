// What the two kernels of the DeltaRule op's recurrence share, so that they give the same bits.
// Defines: HEAD_DIM, BY_CHANNEL. With the latter, `a` holds each key channel's decay, as delta_decay has left it.
//
// The columns of a head's state never meet, so eight lanes keep one in registers. A state page has it as [column][key].
#pragma once
#include "runs.cuh"

constexpr int FOURS = HEAD_DIM / 32;
using Eighth = float4[FOURS];  // of a vector: lane p of eight holds values 4p to 4p + 3 of every 32

// A lane's part of one row.
struct RowInput {
  Eighth q, k;
  float4 decays[BY_CHANNEL ? FOURS : 1];
  float v, b, a;
};

// Where a run's rows lie. Rows before 0 are those replayed from the page.
struct RunInputs {
  const float *qkv, *b, *a;  // of the batch's first row
  const float* log;          // in the page that the run reads
  int replay;
  int first;  // the run's first row in the batch
  int b_stride, a_stride, logged, n_k_heads, n_v_heads;

  DEVICE int qkv_width() const { return (2 * n_k_heads + n_v_heads) * HEAD_DIM; }
  DEVICE int logged_a() const { return logged - n_v_heads * (BY_CHANNEL ? HEAD_DIM : 1); }  // where a starts in a row
  DEVICE const float* vectors(int row) const {
    return row < 0 ? log + (replay + row) * logged : qkv + u64(first + row) * qkv_width();
  }
  DEVICE const float* b_of(int row) const {
    return row < 0 ? vectors(row) + qkv_width() : b + u64(first + row) * b_stride;
  }
  DEVICE const float* a_of(int row) const {
    return row < 0 ? vectors(row) + logged_a() : a + u64(first + row) * a_stride;
  }
  DEVICE const float* v_of(int row, int head) const { return vectors(row) + (2 * n_k_heads + head) * HEAD_DIM; }

  // Eight neighbouring lanes load a row between them, with the v of one column.
  DEVICE RowInput load(int row, int head, int key_head, int column) const {
    RowInput input = {};
    int part = threadIdx.x % 8 * 4;
    const float* q = vectors(row) + key_head * HEAD_DIM + part;
#pragma unroll
    for (int i = 0; i < FOURS; ++i)
      input.q[i] = load4(q + 32 * i), input.k[i] = load4(q + n_k_heads * HEAD_DIM + 32 * i);
    input.v = v_of(row, head)[column];
    input.b = b_of(row)[head];
    if constexpr (BY_CHANNEL) {
#pragma unroll
      for (int i = 0; i < FOURS; ++i) input.decays[i] = load4(a_of(row) + head * HEAD_DIM + part + 32 * i);
    } else {
      input.a = a_of(row)[head];
    }
    return input;
  }

  // Copies the run's tentative rows to a page's log. The whole grid calls it.
  DEVICE void log_tentative(const Run& run, float* kept) const {
    int settled = run.rows - run.tentative;
    int thread = (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
    for (int row = 0; row < run.tentative; ++row)
      for (int i = thread; i < logged; i += gridDim.y * gridDim.x * blockDim.x)
        kept[row * logged + i] = i < qkv_width()  ? vectors(settled + row)[i]
                                 : i < logged_a() ? b_of(settled + row)[min(i - qkv_width(), n_v_heads - 1)]
                                                  : a_of(settled + row)[i - logged_a()];
  }
};

// A lane's share of a dot product.
DEVICE float partial_dot(const Eighth& x, const Eighth& y) {
  float sum = add_dot(0.0f, x[0], y[0]);
#pragma unroll
  for (int i = 1; i < FOURS; ++i) sum += add_dot(0.0f, x[i], y[i]);
  return sum;
}

// What a row does alike to every column.
struct alignas(16) RowScalars {
  float decay, q_scale, k_scale, strength;

  // How much of k is added to a column, whose product with k is `recalled`.
  DEVICE float change(float recalled, float v) const { return strength * fmaf(-decay * k_scale, recalled, v); }
};

// Of a row that eight neighbouring lanes hold.
DEVICE RowScalars scalars_of(const RowInput& row, float rate, float shift) {
  auto squares = [](const Eighth& x) { return across_lanes<8>(partial_dot(x, x), Sum()) + 1e-6f; };
  float k_scale = 1.0f / sqrtf(squares(row.k));
  return {BY_CHANNEL ? 1.0f : expf(rate * softplus(row.a + shift)), 1.0f / sqrtf(squares(row.q) * HEAD_DIM), k_scale,
          sigmoid(row.b) * k_scale};
}

DEVICE void decay_channels(Eighth& state, const float4 (&decays)[BY_CHANNEL ? FOURS : 1]) {
#pragma unroll
  for (int i = 0; i < FOURS * BY_CHANNEL; ++i) state[i] = times(state[i], decays[i]);
}

DEVICE void add_key(Eighth& state, const Eighth& k, float decay, float change) {
#pragma unroll
  for (int i = 0; i < FOURS; ++i) state[i] = add_scaled(BY_CHANNEL ? state[i] : scaled(state[i], decay), k[i], change);
}
