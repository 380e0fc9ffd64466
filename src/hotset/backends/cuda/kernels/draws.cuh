// How an output is sampled, as plan/window.py lays it out.
#pragma once
#include "common.cuh"

struct Draw {
  u64 seed;
  float temperature, top_p, min_p;
  int top_k, first_edit, edits, mask, position;
};

struct Edit {
  int token;
  float penalty, bias;
};
