// Everything that needs PTX. Users have a driver but no toolkit, so no CUDA header may be included.
#pragma once

#define DEVICE __device__ __forceinline__
#define TABLE static __device__ __align__(16) const
// The threads of a block, and optionally the blocks that should fit a multiprocessor at once.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
// A kernel that defines SHARED_BYTES is launched with that much shared memory, which this names.
#define DYNAMIC_SHARED(name) extern __shared__ uint4 name[]

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

DEVICE float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u32 pack_halves(float low, float high) {
  u32 bits;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
#else
  asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
      : "=r"(bits)
      : "f"(low), "f"(high));
#endif
  return bits;
}

// Each on two f16 at once.
DEVICE u32 subtract_halves(u32 a, u32 b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 multiply_halves(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// exp2f in one instruction. What would be subnormal is 0.
DEVICE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// 1 / x likewise, to within one place.
DEVICE float quick_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// sum + the dot product of two words of four signed bytes.
DEVICE int dot4(u32 a, u32 b, int sum) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

// c[16 x 8] += a[16 x 16] b[16 x 8], on a whole warp. With g = lane / 4 and t = lane % 4, a lane holds
//   a0, a2: row g of a;  a1, a3: row g + 8;  b0, b1: column g of b;  a0, a1 pair with b0, and a2, a3 with b1;
//   c[0], c[1]: row g, columns 2t and 2t + 1;  c[2], c[3]: the same of row g + 8.
// The four lanes of a row may share out its 16 values in any way, as long as a and b do it alike.
DEVICE void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#else
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};\n"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#endif
}

// Transposes 8 x 8 f16, of which lane (g, t) holds columns 2t and 2t + 1 of row g.
DEVICE u32 transposed(u32 halves) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(halves));
  return halves;
}

// Waits for the kernel before this one. From sm_90 on, a CUDA graph's kernel starts while that one runs (programmatic
// dependent launch). Every thread calls this before it exits, writes anything, or reads what that kernel writes. Only
// then may the next start, so all earlier ones have ended.
DEVICE void await_turn() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Starts a copy from global to shared memory. It has landed when this thread returns from `await_copies`.
DEVICE void start_copy(uint4* shared, const uint4* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(u32(__cvta_generic_to_shared(shared))), "l"(global)
               : "memory");
#else
  *shared = *global;
#endif
}

DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Makes a group, which may be empty, of the copies that this thread has started since the last.
DEVICE void close_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups of copies but the latest kGroups.
template <int kGroups>
DEVICE void await_copies_but() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroups) : "memory");
#endif
}

// Loads what will not be read again, and so leaves it out of the L1 cache.
DEVICE uint4 load_once(const uint4* address) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

DEVICE u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

DEVICE void nap() { asm volatile("nanosleep.u32 100;"); }

// Loads past every cache, for host memory that the host rewrites while a CUDA graph runs.
DEVICE uint4 load_fresh(const uint4* address) {
  uint4 v;
  asm volatile("ld.volatile.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address)
               : "memory");
  return v;
}

DEVICE u32 load_acquire(const u32* flag) {
  u32 value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

DEVICE void store_relaxed(u32* flag, u32 value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}
