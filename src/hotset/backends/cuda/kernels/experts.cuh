// What the kernels of the Experts op share. Their records (Mail, Jobs, Tile) are explained in backends/gpu/mailbox.py.
// A pair is one (row, choice): row * top_k + choice.
#pragma once
#include "common.cuh"
#include "mailbox.h"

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
