// delta_rule for many rows, with the same bits. Grid: (HEAD_DIM / BLOCK_COLUMNS, value heads).
// Defines: those of delta.cuh, COLUMNS (of the state, that a lane has a part of) and SHARED_BYTES.
//
// Rows come in tiles through shared memory, so a block loads each once and works out its scalars once. The next tile
// waits in registers meanwhile.
#include "delta.cuh"
#include "scattered_sum.cuh"

constexpr int THREADS = 128;
constexpr int STEP = THREADS / 8;  // the rows of a tile
constexpr int BLOCK_COLUMNS = 16 * COLUMNS;

struct RowTile {
  float4 vectors[STEP][2 + BY_CHANNEL][FOURS][8];  // q, k and the decays
  RowScalars scalars[STEP];
  float v[STEP][BLOCK_COLUMNS];
};
static_assert(SHARED_BYTES == sizeof(RowTile));

// A column's eight lanes lie four apart, as shared memory is faster if neighbouring lanes read the same words. They add
// up in the order of `across_lanes<8>`.
DEVICE float across_column(float value) {
#pragma unroll
  for (int step = 16; step >= 4; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

KERNEL(THREADS, 1)
delta_rule_tiled(const float* qkv, const float* b, int b_stride, const float* a, int a_stride, int logged,
                 float* target, int n_k_heads, int grouped, const float* ssm_a, const float* dt_bias, const Run* runs,
                 int rows, u8* cache, u64 page_bytes) {
  DYNAMIC_SHARED(shared);
  RowTile& tile = *reinterpret_cast<RowTile*>(shared);
  int head = blockIdx.y;
  int n_v_heads = gridDim.y;
  int key_head = grouped ? head / (n_v_heads / n_k_heads) : head % n_k_heads;
  int block_column = blockIdx.x * BLOCK_COLUMNS;
  int column = (4 * warp_id() + lane_id() % 4) * COLUMNS;  // the lane's first, within the block
  int part = lane_id() / 4;
  int own = (head * HEAD_DIM + block_column + column) * HEAD_DIM + 4 * part;
  int log_start = n_v_heads * HEAD_DIM * HEAD_DIM;
  int loaded_row = threadIdx.x / 8, loaded_part = threadIdx.x % 8;
  float rate = ssm_a[head], shift = dt_bias[head];
  await_turn();

  RunInputs inputs = {qkv, b, a, nullptr, 0, 0, b_stride, a_stride, logged, n_k_heads, n_v_heads};
  RowInput next;
  float next_v[2 * COLUMNS];
  auto load = [&](int row) {
    next = inputs.load(row, head, key_head, block_column + loaded_part);
    next_v[0] = next.v;
#pragma unroll
    for (int i = 1; i < 2 * COLUMNS; ++i) next_v[i] = inputs.v_of(row, head)[block_column + 8 * i + loaded_part];
  };
  // A row that only fills up the tile leaves the state as it is.
  auto stage = [&](bool is_filler) {
    RowScalars scalars = scalars_of(next, rate, shift);
    float4 zeros = {}, ones = {1.0f, 1.0f, 1.0f, 1.0f};
    __syncthreads();  // every warp is done with the last tile
    if (loaded_part == 0) tile.scalars[loaded_row] = is_filler ? RowScalars{1.0f, 0.0f, 0.0f, 0.0f} : scalars;
#pragma unroll
    for (int i = 0; i < FOURS; ++i) {
      auto& vectors = tile.vectors[loaded_row];
      vectors[0][i][loaded_part] = next.q[i];
      vectors[1][i][loaded_part] = is_filler ? zeros : next.k[i];
      if constexpr (BY_CHANNEL) vectors[1 + BY_CHANNEL][i][loaded_part] = is_filler ? ones : next.decays[i];
    }
#pragma unroll
    for (int i = 0; i < 2 * COLUMNS; ++i) tile.v[loaded_row][8 * i + loaded_part] = is_filler ? 0.0f : next_v[i];
    __syncthreads();
  };

  Eighth state[COLUMNS];
  // Applies eight rows of the tile, and leaves in `results` that of the lane's row `first + part`.
  auto apply = [&](int first, float (&results)[COLUMNS]) {
    float partials[COLUMNS][8];
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      RowInput now;
      const auto& vectors = tile.vectors[first + r];
#pragma unroll
      for (int i = 0; i < FOURS; ++i) {
        now.q[i] = vectors[0][i][part], now.k[i] = vectors[1][i][part];
        if constexpr (BY_CHANNEL) now.decays[i] = vectors[1 + BY_CHANNEL][i][part];
      }
      const RowScalars scalars = tile.scalars[first + r];
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) {
        decay_channels(state[c], now.decays);
        float change = scalars.change(across_column(partial_dot(now.k, state[c])), tile.v[first + r][column + c]);
        add_key(state[c], now.k, scalars.decay, change);
        partials[c][r] = partial_dot(now.q, state[c]);
      }
    }
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) results[c] = scattered_sum<4>(partials[c]) * tile.scalars[first + part].q_scale;
  };

  target += head * HEAD_DIM + block_column + column;
  for (int first = 0; first < rows; first += runs++->rows) {
    const Run run = *runs;
    const float* past = state_page(cache, page_bytes, max(run.source, 0));
    float* kept = state_page(cache, page_bytes, run.target);
    inputs.first = first;
    inputs.log = past + log_start;
    inputs.replay = run.replay;
    auto cell = [&](int i) { return own + i / FOURS * HEAD_DIM + i % FOURS * 32; };
#pragma unroll
    for (int i = 0; i < COLUMNS * FOURS; ++i)
      state[i / FOURS][i % FOURS] = run.source >= 0 ? load4(past + cell(i)) : float4{};

    // Tiles end where the tentative rows start, since the state is kept as it is there.
    int settled = run.rows - run.tentative;
    load(min(loaded_row - run.replay, run.rows - 1));
    for (int start = -run.replay, stop;; start = stop) {
      if (start == settled)
#pragma unroll
        for (int i = 0; i < COLUMNS * FOURS; ++i) store4(kept + cell(i), state[i / FOURS][i % FOURS]);
      if (start == run.rows) break;
      stop = min(start + STEP, start < settled ? settled : run.rows);
      stage(start + loaded_row >= stop);
      load(min(stop + loaded_row, run.rows - 1));
#pragma unroll 1
      for (int done = 0; start + done < stop; done += 8) {
        float results[COLUMNS];
        apply(done, results);
        int row = start + done + part;
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c)
          if (row >= 0 && row < stop) target[u64(first + row) * n_v_heads * HEAD_DIM + c] = results[c];
      }
    }
    inputs.log_tentative(run, kept + log_start);
  }
}
