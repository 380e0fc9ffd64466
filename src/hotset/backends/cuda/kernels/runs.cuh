// A batch's runs, as plan/batch.py defines them, for the ops that keep state.
// A thread keeps the same cells of every slot, so a run can read what the one before wrote with no barrier.
#pragma once
#include "common.cuh"

struct Run {
  int rows, source, replay, target, tentative;
};

DEVICE float* state_slot(u8* store, u64 slot_bytes, int slot) {
  return reinterpret_cast<float*>(store + slot * slot_bytes);
}
