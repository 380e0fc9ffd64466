// What the kernels of the Experts op share. Their records (Mail, Jobs, Tile) are explained in backends/gpu/mailbox.py.
// A pair is one (row, choice): row * top_k + choice.
#pragma once
#include "common.cuh"
#include "mailbox.h"

constexpr int POOLED = -2;  // among `gpu_ids`

// The whole block waits until the host raises `flag`. If that takes `patience_ns`, the step is void: the GPU says so
// in `voided`, waits for nothing more, and runs on to the end of the graph, so that a stopped or dead host never hangs
// it.
DEVICE void await_host(const u32* flag, u32 step, Jobs* jobs, u32* voided, u64 patience_ns) {
  if (threadIdx.x == 0) {
    u64 start = now_ns();
    while (load_acquire(flag) != step && *static_cast<volatile u32*>(&jobs->voided) != step) {
      if (now_ns() - start > patience_ns) {
        store_relaxed(voided, step);
        store_relaxed(&jobs->voided, step);
      }
      nap();
    }
  }
  __syncthreads();
}

// One row with no expert absent needs no `dispatch`: each of its choices is a job. `slot_of` is the layer's own.
DEVICE Job direct_job(const int* ids, const int* slot_of, int choice) {
  int expert = peek(ids + choice);
  return {slot_of[max(expert, 0)], expert, 1, {choice}};
}

DEVICE int find(const int* values, int count, int value) {
  int found = -1;
  for (int j = 0; j < count; ++j) found = values[j] == value ? j : found;
  return found;
}

DEVICE bool contains(const int* values, int count, int value) { return find(values, count, value) >= 0; }

// How many of the flags before this thread's are set, and how many of all.
DEVICE int2 rank_among(const bool* flags, int count) {
  int2 found = {0, 0};
  for (int j = 0; j < count; ++j) {
    found.x += flags[j] && j < int(threadIdx.x);
    found.y += flags[j];
  }
  return found;
}

// Rounds a wanted count to a whole one of at most `most`. What is left over stays in `credit`, for later layers.
DEVICE int take_count(float& credit, float wanted, int most) {
  credit += wanted;
  int count = max(0, min(int(floorf(credit + 0.5f)), most));
  credit = fminf(fmaxf(credit - count, -0.5f), 0.49f);
  return count;
}
