// The Embed op. Grid: rows. The table may lie in mapped host memory. Defines: FORMAT.
#include "formats.cuh"

KERNEL(64) embed(const u8* table, const int* tokens, float* target, int width, float scale) {
  await_turn();
  const u8* row = row_of<FORMAT>(table, tokens[blockIdx.x], width);
  for (int g = threadIdx.x; g < width / 32; g += 64) {
    float w[32];
    unpack_floats<FORMAT>(row, g, w);
#pragma unroll
    for (int i = 0; i < 32; i += 4)
      store4(target + u64(blockIdx.x) * width + 32 * g + i, scaled({w[i], w[i + 1], w[i + 2], w[i + 3]}, scale));
  }
}
