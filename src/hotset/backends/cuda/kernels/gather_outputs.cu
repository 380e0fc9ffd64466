// The GatherOutputs op: copies the rows that logits are wanted for. Grid: outputs.
#include "common.cuh"

KERNEL(256) gather_outputs(const float* source, const int* outputs, float* target, int width) {
  await_turn();
  for (int i = threadIdx.x; i < width; i += 256)
    target[u64(blockIdx.x) * width + i] = source[u64(outputs[blockIdx.x]) * width + i];
}
