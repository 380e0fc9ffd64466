// Converts a GEMM's input for tensor cores: each row as f16, scaled into range, and the factor that undoes that.
// Grid: rows. Defines: those of input.cuh, and HELD: the float4s that a thread keeps in registers while the row's
// largest value is found. Any others are loaded twice.
#include "input.cuh"

KERNEL(256)
to_halves(const float* source, int source_width, u32* halves, float* factors, int width, const float* norm, float eps,
          const int* ids, const int* slot_of) {
  // With `ids`, rows are (row, choice) pairs, and only those of this wave's experts are ready.
  if (ids && (ids[blockIdx.x] < 0 || slot_of[ids[blockIdx.x]] < 0)) return;
  const float* row = source + u64(blockIdx.x) * source_width;
  float top = 0.0f, squares = 0.0f, unused = 0.0f;
  auto column = [](int i) { return 4 * (256 * i + int(threadIdx.x)); };
  float4 held[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    // Past the end a thread loads the row's last values again: with no branch, all its loads are in flight together.
    float more_squares = squares;
    held[i] = FusedInput::load(row, min(column(i), width - 4), width, norm, more_squares);
    squares = column(i) < width ? more_squares : squares;
    top = fmaxf(top, largest(held[i]));
  }
  for (int k = column(HELD); k < width; k += 4 * 256)
    top = fmaxf(top, largest(FusedInput::load(row, k, width, norm, squares)));
  top = across_block<256>(top, Max());
  // A power of two, so that scaling rounds nothing: the largest value lands in [2^14, 2^15).
  float unit = __uint_as_float(__float_as_uint(fmaxf(top, 1e-30f)) & 0x7f800000u) * (1.0f / 16384),
        inverse = 1.0f / unit;
  auto store = [&](int k, float4 v) {
    v = scaled(v, inverse);
    *reinterpret_cast<uint2*>(halves + (u64(blockIdx.x) * width + k) / 2) = {pack_halves(v.x, v.y),
                                                                             pack_halves(v.z, v.w)};
  };
#pragma unroll
  for (int i = 0; i < HELD; ++i)
    if (column(i) < width) store(column(i), held[i]);
  for (int k = column(HELD); k < width; k += 4 * 256) store(k, FusedInput::load(row, k, width, norm, unused));
  if (FusedInput::normed) unit *= inverse_rms(across_block<256>(squares, Sum()), width, eps);
  if (threadIdx.x == 0) factors[blockIdx.x] = unit;
}
