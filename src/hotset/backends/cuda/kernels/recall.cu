// The Recall op.
#include "streams.cuh"

KERNEL(256)
recall(const float* memory, float* streams, float* normed, int width, const float* key_norm, float key_eps,
       const float* query_norm, float query_eps, const float* out_norm, float out_eps) {
  await_turn();
  int own = blockIdx.y * width;
  memory += u64(blockIdx.x) * (gridDim.y + 1) * width;
  streams += stream_index() * width, normed += stream_index() * width;
  const float* value = memory + gridDim.y * width;
  Normed key(memory + own, width, key_norm + own, key_eps), query(streams, width, query_norm + own, query_eps);
  float match = 0.0f;
  each_four(width, [&](int k) { match = add_dot(match, key[k], query[k]); });
  match = across_block<256>(match, Sum()) / sqrtf(width);
  float share = sigmoid(((match > 0) - (match < 0)) * sqrtf(fmaxf(fabsf(match), 1e-6f)));
  each_four(width, [&](int k) {
    store4(normed + k, scaled(load4(value + k), share));
    store4(streams + k, add_scaled(load4(streams + k), load4(value + k), share));
  });
  Normed added(normed, width, out_norm + own, out_eps);
  each_four(width, [&](int k) { store4(normed + k, added[k]); });
}
