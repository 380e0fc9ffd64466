// Stands in for the kernels' intrinsics.cuh and for CUDA's built-ins, so that a C++ compiler can build the kernels.
// Blocks run one after another. Each of a block's threads is a fibre, and runs until it meets a barrier.
#pragma once

#define DEVICE inline __attribute__((always_inline))
#define TABLE alignas(16) static const
#define KERNEL(...) static void
#define __shared__ static thread_local
#define DYNAMIC_SHARED(name) __shared__ uint4 name[SHARED_BYTES / 16]

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct alignas(16) uint4 {
  u32 x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  u32 x, y;
};
struct alignas(8) int2 {
  int x, y;
};
struct alignas(8) float2 {
  float x, y;
};
struct Index {
  u32 x, y, z;
};

// In fibres.cpp.
extern __thread Index threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
void __syncwarp();
using LaneWords = u32[8];
const LaneWords* share_with_warp(const void* mine,
                                 int bytes);  // what each lane gave; valid until the next call but one
void begin_grid(const u32* shape, void (*kernel)(const u64*), const u64* cells);
void run_grid(const u32* shape, void (*kernel)(const u64*), const u64* cells);
void await_turn();
void queue_copy(void* to, const void* from);
void await_copies();
void close_copies();
void land_copies(int groups_left);
void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1);
u64 now_ns();
void nap();

extern "C" {
extern int system_fences;  // x86 needs none, so tests count them
float tanhf(float);
float expf(float), exp2f(float), logf(float), log1pf(float), sqrtf(float), fabsf(float), floorf(float), rintf(float);
float fminf(float, float), fmaxf(float, float), fmaf(float, float, float);
void sincosf(float, float*, float*);
float erff(float);
}

// CUDA would compare a signed and an unsigned number as unsigned, and would cut no 64-bit one short.
template <class A, class B>
void min(A, B) = delete;
template <class A, class B>
void max(A, B) = delete;
DEVICE int min(int a, int b) { return a < b ? a : b; }
DEVICE int max(int a, int b) { return a > b ? a : b; }
DEVICE float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
DEVICE int __float2int_rn(float value) { return value == value ? int(rintf(value)) : 0; }
DEVICE u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return (u64(high) << 32 | low) >> shift % 32; }
DEVICE int __popc(u32 bits) { return __builtin_popcount(bits); }
DEVICE void __threadfence_system() { __atomic_fetch_add(&system_fences, 1, __ATOMIC_SEQ_CST); }
DEVICE void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
DEVICE int atomicAdd(int* cell, int amount) { return __atomic_fetch_add(cell, amount, __ATOMIC_SEQ_CST); }
DEVICE u64 atomicAdd(u64* cell, u64 amount) { return __atomic_fetch_add(cell, amount, __ATOMIC_SEQ_CST); }
DEVICE void atomicAdd(float* cell, float amount) { *cell += amount; }  // no two threads add to one float
DEVICE u64 atomicExch(u64* cell, u64 value) { return __atomic_exchange_n(cell, value, __ATOMIC_SEQ_CST); }

DEVICE u32 __byte_perm(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= u32((u64(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

template <class T>
DEVICE T __shfl_xor_sync(u32, T value, int mask) {
  __builtin_memcpy(&value, share_with_warp(&value, sizeof value)[threadIdx.x % 32 ^ mask], sizeof value);
  return value;
}

template <class T>
DEVICE T __shfl_sync(u32, T value, int lane) {
  __builtin_memcpy(&value, share_with_warp(&value, sizeof value)[lane], sizeof value);
  return value;
}

DEVICE bool __any_sync(u32, int mine) {
  const LaneWords* lanes = share_with_warp(&mine, sizeof mine);
  for (int lane = 0; lane < 32; ++lane) mine |= lanes[lane][0];
  return mine;
}

DEVICE u32 transposed(u32 halves) {
  const LaneWords* lanes = share_with_warp(&halves, sizeof halves);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  auto of_row = [&](int row) { return lanes[4 * row + g / 2][0] >> g % 2 * 16 & 0xffff; };
  return of_row(2 * t) | of_row(2 * t + 1) << 16;
}

DEVICE float half_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

DEVICE u32 pack_halves(float low, float high) {
  return __builtin_bit_cast(u16, _Float16(low)) | u32(__builtin_bit_cast(u16, _Float16(high))) << 16;
}

DEVICE u32 subtract_halves(u32 a, u32 b) {
  return pack_halves(half_to_float(a) - half_to_float(b), half_to_float(a >> 16) - half_to_float(b >> 16));
}

DEVICE u32 multiply_halves(u32 a, u32 b) {
  return pack_halves(half_to_float(a) * half_to_float(b), half_to_float(a >> 16) * half_to_float(b >> 16));
}

DEVICE float quick_exp2(float x) { return exp2f(x); }
DEVICE float quick_inverse(float x) { return 1 / x; }

DEVICE int dot4(u32 a, u32 b, int sum) {
  for (int i = 0; i < 32; i += 8) sum += static_cast<signed char>(a >> i) * static_cast<signed char>(b >> i);
  return sum;
}

DEVICE void start_copy(uint4* shared, const uint4* global) { queue_copy(shared, global); }
template <int kGroups>
DEVICE void await_copies_but() {
  land_copies(kGroups);
}
DEVICE uint4 load_once(const uint4* address) { return *address; }
DEVICE void prefetch(const void*) {}
DEVICE uint4 load_fresh(const uint4* address) { return *address; }
DEVICE u32 load_acquire(const u32* flag) { return __atomic_load_n(flag, __ATOMIC_ACQUIRE); }
DEVICE void store_relaxed(u32* flag, u32 value) { __atomic_store_n(flag, value, __ATOMIC_RELAXED); }
