// Runs a grid on one x86-64 thread. A barrier that can never open aborts, as it would hang a GPU.
//
// It is as unhelpful as a GPU may be: shared memory starts as junk, a copy to it lands only when it is awaited, and in
// a graph a kernel's first block runs up to `await_turn` before the kernel that it follows.
#include <immintrin.h>
#include <link.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <span>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

struct Index {
  unsigned x, y, z;
};
using LaneWords = unsigned[8];
using Kernel = void (*)(const unsigned long long*);

[[gnu::tls_model("local-dynamic")]] __thread Index threadIdx, blockIdx, blockDim, gridDim;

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
constexpr int kJunk = 0x7f;  // a huge int or float, and a NaN as f16
enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, AWAITING_TURN, DONE };

struct Block {
  Kernel kernel;
  const unsigned long long* cells = nullptr;  // null unless its grid has begun
  bool early;                                 // the kernel before it has not run yet
  int waiting;                                // lanes of the running warp that are at a warp barrier
  void* scheduler;
  void* resume[kThreads];
  State states[kThreads];
  int turns[kThreads];
  LaneWords shared[2][kThreads];
  std::vector<std::pair<__m128i*, __m128i>> copies[kThreads];
  alignas(64) char stacks[kThreads][kStack];
};
__thread Block* block;

// Gives the block of the grid that has begun with these arguments, or with null one that is free.
Block* block_of(const unsigned long long* cells) {
  thread_local auto blocks = std::make_unique_for_overwrite<Block[]>(2);
  return blocks[0].cells == cells ? &blocks[0] : blocks[1].cells == cells ? &blocks[1] : nullptr;
}

// A kernel's shared memory is all the thread-local data of its library. It is empty until the thread first uses it.
std::span<char> shared_memory(Kernel kernel) {
  thread_local std::unordered_map<Kernel, std::span<char>> known;
  if (auto found = known.find(kernel); found != known.end()) return found->second;
  auto look = [](dl_phdr_info* library, size_t, void* wanted) -> int {
    const size_t offset = reinterpret_cast<size_t>(wanted) - library->dlpi_addr;
    bool has_kernel = false;
    size_t size = 0;
    for (const auto& part : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
      has_kernel |= part.p_type == PT_LOAD && offset - part.p_vaddr < part.p_memsz;
      if (part.p_type == PT_TLS) size = part.p_memsz;
    }
    if (has_kernel && (library->dlpi_tls_data || !size))
      known[reinterpret_cast<Kernel>(wanted)] = {static_cast<char*>(library->dlpi_tls_data), size};
    return has_kernel;
  };
  dl_iterate_phdr(look, reinterpret_cast<void*>(kernel));
  return known.contains(kernel) ? known[kernel] : std::span<char>();
}

bool can_run(int thread) {
  return block->states[thread] != DONE && !(block->early && block->states[thread] == AWAITING_TURN);
}

// Makes a warp's next lane under `above` the current one. Gives where it resumes, or null if none is left.
inline void* next_lane(int first, int above) {
  for (int thread = above - 1; thread >= first; --thread)
    if (can_run(thread)) return block->resume[threadIdx.x = thread];
  return nullptr;
}

// Goes straight on to the next lane. That is mostly at the same place in the kernel, so its returns are predicted.
inline void leave(State state) {
  const int thread = threadIdx.x;
  block->states[thread] = state;
  block->waiting += state == AT_WARP_BARRIER;
  void* next = next_lane(thread / 32 * 32, thread);
  switch_fibre(&block->resume[thread], next ? next : block->scheduler);
}

void start() {
  block->kernel(block->cells);
  leave(DONE);
}

// Runs a warp until it is done or at a block barrier. Lanes go last first, so that one which counts on lane 0 having
// gone ahead is caught.
void run_warp(int first) {
  do {
    block->waiting = 0;
    if (void* lane = next_lane(first, first + 32)) switch_fibre(&block->scheduler, lane);
    if (block->waiting % 32) {
      std::fputs("emulator: only part of a warp reached a warp-wide operation\n", stderr);
      std::abort();
    }
  } while (block->waiting);
}

void start_block(int threads) {
  for (int thread = 0; thread < threads; ++thread) {
    void** top = reinterpret_cast<void**>(block->stacks[thread] + kStack) - 2;
    *top = reinterpret_cast<void*>(start);
    block->resume[thread] = top - 6, block->states[thread] = READY, block->turns[thread] = 0;
    block->copies[thread].clear();
  }
  if (auto memory = shared_memory(block->kernel); !memory.empty()) std::memset(memory.data(), kJunk, memory.size());
}

void run_block(int threads, bool backwards) {
  for (bool alive = true; alive;) {
    for (int first = 0; first < threads; first += 32) run_warp(backwards ? threads - 32 - first : first);
    alive = false;
    for (int thread = 0; thread < threads; ++thread) alive |= can_run(thread);
  }
}

void enter_grid(const unsigned* shape, Block* own, Kernel kernel, const unsigned long long* cells, bool early) {
  block = own, block->kernel = kernel, block->cells = cells, block->early = early;
  gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], 1, 1}, blockIdx = {};
}

}  // namespace

void __syncthreads() { leave(AT_BLOCK_BARRIER); }
void __syncwarp() { leave(AT_WARP_BARRIER); }

void await_turn() {
  if (block->early) leave(AWAITING_TURN);
}

// Both addresses must be aligned, as on a GPU.
void queue_copy(void* to, const void* from) {
  block->copies[threadIdx.x].emplace_back(static_cast<__m128i*>(to), _mm_load_si128(static_cast<const __m128i*>(from)));
  _mm_store_si128(static_cast<__m128i*>(to), _mm_set1_epi8(kJunk));
}

// A copy to nowhere ends a group.
void close_copies() { block->copies[threadIdx.x].emplace_back(nullptr, __m128i{}); }

void land_copies(int groups_left) {
  auto& copies = block->copies[threadIdx.x];
  auto end = copies.end();
  while (end != copies.begin() && (end[-1].first || groups_left-- > 0)) --end;
  for (auto copy = copies.begin(); copy != end; ++copy)
    if (copy->first) *copy->first = copy->second;
  copies.erase(copies.begin(), end);
}

void await_copies() {
  close_copies();
  land_copies(0);
}

const LaneWords* share_with_warp(const void* mine, int bytes) {
  LaneWords* lanes = block->shared[block->turns[threadIdx.x]++ % 2];
  const int thread = threadIdx.x;
  if (bytes == 4)  // most are, and this needs no call
    std::memcpy(lanes[thread], mine, 4);
  else
    std::memcpy(lanes[thread], mine, bytes);
  leave(AT_WARP_BARRIER);
  return lanes + thread / 32 * 32;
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

// Runs a grid's first block as far as `await_turn`. `run_grid` goes on from there, if it is given the same `cells`.
void begin_grid(const unsigned* shape, Kernel kernel, const unsigned long long* cells) {
  enter_grid(shape, block_of(nullptr), kernel, cells, true);
  start_block(shape[3]);
  run_block(shape[3], false);
}

// `shape` is the grid's three sizes and the threads in a block. The order of warps alternates, to show missing
// barriers.
void run_grid(const unsigned* shape, Kernel kernel, const unsigned long long* cells) {
  thread_local bool backwards = false;
  Block* begun = block_of(cells);
  enter_grid(shape, begun ? begun : block_of(nullptr), kernel, cells, false);
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        if (!std::exchange(begun, nullptr)) start_block(shape[3]);
        run_block(shape[3], backwards = !backwards);
      }
  block->cells = nullptr;
}

unsigned long long now_ns() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}
void nap() { std::this_thread::yield(); }
