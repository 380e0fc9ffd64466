// State pages, for the recurrent ops, which walk a batch's runs (plan/batch.py defines Run).
// A thread keeps the same cells of every page, so a run can read what the one before wrote with no barrier.
#pragma once
#include "common.cuh"

DEVICE float* state_page(u8* cache, u64 page_bytes, int page) {
  return reinterpret_cast<float*>(cache + page * page_bytes);
}
