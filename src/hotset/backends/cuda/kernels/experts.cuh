// What the kernels of the Experts op hand to one another. A pair is one (row, choice): row * top_k + choice.
#pragma once
#include "common.cuh"
#include "mailbox.h"

constexpr int MAX_EXPERTS = 1024;

// Narrow batches: one expert on the GPU, and the pairs that chose it.
struct Job {
  int slot, expert, count;
  int pairs[MAX_DECODE_ROWS];
};

// One layer's work, in device memory. Hits come first among the jobs, then pulls.
struct Jobs {
  int hits, pulls, pooled;
  u32 voided;              // the last step in which a wait timed out
  float credit;            // pulls owed, so that fractions even out over layers
  int gpu_ids[MAX_PAIRS];  // the routing, with -1 for what the pool computes
  Job jobs[MAX_PAIRS];
};

// Wide batches: up to TILE_ROWS pairs that chose one expert.
constexpr int TILE_ROWS = 64;

struct Tile {
  int expert, first, count;
};

// The whole block waits until the host raises `flag`. If that takes `patience_ns`, the step is void: the GPU says so
// in `voided`, waits for nothing more, and runs on to the end of the graph, so that a stopped or dead host never hangs
// it.
DEVICE void await_host(const u32* flag, u32 round, Jobs* jobs, u32* voided, u64 patience_ns) {
  if (threadIdx.x == 0) {
    u64 start = now_ns();
    while (load_acquire(flag) != round && *static_cast<volatile u32*>(&jobs->voided) != round) {
      if (now_ns() - start > patience_ns) {
        store_relaxed(voided, round);
        store_relaxed(&jobs->voided, round);
      }
      nap();
    }
  }
  __syncthreads();
}
