// Runs a grid on one x86-64 thread. A barrier that can never open aborts, as it would hang a GPU.
#include <immintrin.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <thread>

struct Index {
  unsigned x, y, z;
};
using LaneWords = unsigned[8];
using Kernel = void (*)(const unsigned long long*);

__thread Index threadIdx, blockIdx, blockDim, gridDim;

extern "C" {
int system_fences;
}

// Saves the callee-saved registers and the stack pointer in *from, and resumes `to`.
extern "C" void switch_fibre(void** from, void* to);
asm(R"(
.text
switch_fibre:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace {

constexpr int kThreads = 1024, kStack = 32 * 1024 + 64;
enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE };

struct Block {
  Kernel kernel;
  const unsigned long long* cells;
  void* scheduler;
  void* resume[kThreads];
  State states[kThreads];
  int turns[kThreads];
  LaneWords shared[2][kThreads];
  alignas(64) char stacks[kThreads][kStack];
};
__thread Block* block;

void leave(State state) {
  block->states[threadIdx.x] = state;
  switch_fibre(&block->resume[threadIdx.x], block->scheduler);
}

void start() {
  block->kernel(block->cells);
  leave(DONE);
}

// Runs a warp until it is done or at a block barrier. Lanes go last first, so that one which counts on lane 0 having
// gone ahead is caught.
void run_warp(int first) {
  for (int waiting = 32; waiting;) {
    waiting = 0;
    for (int thread = first + 31; thread >= first; --thread) {
      if (block->states[thread] == DONE) continue;
      threadIdx.x = thread;
      switch_fibre(&block->scheduler, block->resume[thread]);
      waiting += block->states[thread] == AT_WARP_BARRIER;
    }
    if (waiting % 32) {
      std::fputs("emulator: only part of a warp reached a warp-wide operation\n", stderr);
      std::abort();
    }
  }
}

void run_block(int threads, bool backwards) {
  for (int thread = 0; thread < threads; ++thread) {
    void** top = reinterpret_cast<void**>(block->stacks[thread] + kStack) - 2;
    *top = reinterpret_cast<void*>(start);
    block->resume[thread] = top - 6, block->states[thread] = READY, block->turns[thread] = 0;
  }
  for (bool alive = true; alive;) {
    for (int first = 0; first < threads; first += 32) run_warp(backwards ? threads - 32 - first : first);
    alive = false;
    for (int thread = 0; thread < threads; ++thread) alive |= block->states[thread] != DONE;
  }
}

}  // namespace

void __syncthreads() { leave(AT_BLOCK_BARRIER); }
void __syncwarp() { leave(AT_WARP_BARRIER); }

const LaneWords* share_with_warp(const void* mine, int bytes) {
  LaneWords* lanes = block->shared[block->turns[threadIdx.x]++ % 2];
  std::memcpy(lanes[threadIdx.x], mine, bytes);
  __syncwarp();
  return lanes + threadIdx.x / 32 * 32;
}

// With the fragment layout that the PTX manual gives for mma.m16n8k16: lanes 4g to 4g + 3 hold row g and column g.
void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  const unsigned mine[] = {a0, a2, a1, a3, b0, b1};
  const LaneWords* lanes = share_with_warp(mine, sizeof mine);
  const auto four = [lanes](int lane, int word) { return _mm_cvtph_ps(_mm_loadu_si64(&lanes[lane][word])); };
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    __m128 sum = {};
    for (int t = 0; t < 4; ++t) sum += four(4 * row + t, i / 2 * 2) * four(4 * (column + i % 2) + t, 4);
    c[i] += sum[0] + sum[1] + sum[2] + sum[3];
  }
}

// `shape` is the grid's three sizes and the threads in a block. The order of warps alternates, to show missing
// barriers.
void run_grid(const unsigned* shape, Kernel kernel, const unsigned long long* cells) {
  thread_local auto owned = std::make_unique_for_overwrite<Block>();
  thread_local bool backwards = false;
  block = owned.get(), block->kernel = kernel, block->cells = cells;
  gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], 1, 1};
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block(shape[3], backwards = !backwards);
}

unsigned long long now_ns() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}
void nap() { std::this_thread::yield(); }
