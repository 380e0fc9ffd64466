// The doorbell's records in mapped host memory, shared by the CUDA kernels and native/experts/doorbell.cpp.
// mailbox.py has the same layout for Python.
//
// A flag is raised by writing the step's number to it, so nothing is ever cleared. Whoever raises a flag has first
// written, and fenced, what it announces. Flags that the host raises have cache lines of their own.
#pragma once

constexpr int MAX_DECODE_ROWS = 8;    // rows in a decode batch
constexpr int MAX_CHOICES = 16;  // experts a row
constexpr int MAX_PAIRS = MAX_DECODE_ROWS * MAX_CHOICES;

// The low bits of Mail::asked say what the GPU wants; it waits for nothing else.
constexpr unsigned WANTS_POOL = 1, WANTS_STAGING = 2, WANT_BITS = 2;

// One for each expert layer. An MTP layer, which is the last, has one for each step of a chain.
struct alignas(128) Mail {
  unsigned asked;                      // GPU: round << WANT_BITS | wants
  int hits, pulls, pooled;             // distinct experts of each kind
  unsigned link_ns[2];                 // how long the two pulls took
  alignas(128) unsigned staged;        // host: pulled[i] lies in place i of the staging ring
  alignas(128) unsigned answered;      // host: the pool's sum is ready
  alignas(128) int routed[MAX_PAIRS];  // [row][choice]
  int pool_ids[MAX_PAIRS];             // the same, with -1 for what the GPU computes
  float weights[MAX_PAIRS];
  int pulled[MAX_PAIRS];
};
