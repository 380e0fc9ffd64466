// Converts a GEMM's input for tensor cores: each row as f16, scaled into range, and the factor that undoes that.
// Grid: rows. Defines: those of input.cuh.
#include "input.cuh"

KERNEL(256)
to_halves(const float* source, int source_width, u32* halves, float* factors, int width, const float* norm, float eps,
          const int* ids, const int* slot_of) {
  // With `ids`, rows are (row, choice) pairs, and only those of this wave's experts are ready.
  if (ids && (ids[blockIdx.x] < 0 || slot_of[ids[blockIdx.x]] < 0)) return;
  const float* row = source + u64(blockIdx.x) * source_width;
  float top = 0.0f, squares = 0.0f, unused = 0.0f;
  for (int k = 4 * threadIdx.x; k < width; k += 4 * 256)
    top = fmaxf(top, largest(FusedInput::load(row, k, width, norm, squares)));
  top = across_block<256>(top, Max());
  // A power of two, so that scaling rounds nothing: the largest value lands in [2^14, 2^15).
  float unit = __uint_as_float(__float_as_uint(fmaxf(top, 1e-30f)) & 0x7f800000u) * (1.0f / 16384),
        inverse = 1.0f / unit;
  for (int k = 4 * threadIdx.x; k < width; k += 4 * 256) {
    float4 v = scaled(FusedInput::load(row, k, width, norm, unused), inverse);
    *reinterpret_cast<uint2*>(halves + (u64(blockIdx.x) * width + k) / 2) = {pack_halves(v.x, v.y),
                                                                             pack_halves(v.z, v.w)};
  }
  if (FusedInput::normed) unit *= inverse_rms(across_block<256>(squares, Sum()), width, eps);
  if (threadIdx.x == 0) factors[blockIdx.x] = unit;
}
