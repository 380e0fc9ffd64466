// Makes the window of a draft's next step: a row for each output of the last, one position on. A thread takes one.
// From the second step on, the two windows are the same memory.
#include "draws.cuh"

KERNEL(32)
next_draft(int count, const int* drawn, const Draw* last_draws, const int* last_outputs, const int* last_positions,
           const int* last_first_page, Draw* draws, int* outputs, int* tokens, int* positions, int* first_page,
           int* sources) {
  await_turn();
  int i = threadIdx.x;
  if (i >= count) return;
  int row = last_outputs[i];
  Draw draw = last_draws[i];
  draw.position += 1, draw.edits = 0, draw.mask = -1;
  draws[i] = draw, outputs[i] = i, tokens[i] = drawn[i], sources[i] = row;
  positions[i] = last_positions[row] + 1, first_page[i] = last_first_page[row];
}
