// How an output is sampled, as plan/batch.py lays it out.
#pragma once
#include "common.cuh"

struct SamplingParams {
  u64 seed;
  float temperature, top_p, min_p;
  int top_k, first_adjustment, adjustments, mask, position;
};

struct LogitAdjustment {
  int token;
  float penalty, bias;
};
