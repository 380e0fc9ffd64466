// The Sample op, as the reference backend defines it: top-k, top-p and min-p, then a Gumbel-max draw. Grid: outputs.
// Sums are of integers, so that the result does not depend on the order in which threads list the candidates.
#include "common.cuh"

constexpr int THREADS = 1024;
constexpr float REACH = 20.0f;  // noise cannot lift a token that is further than this below the best

struct Candidate {
  float score;  // (logit - best) / temperature
  int token;
};

// Orders as the floats do, with NaN lowest and no negative zero.
DEVICE u32 key_of(float value) {
  u32 bits = __float_as_uint(fmaxf(value, minus_infinity()) + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

DEVICE u64 entry(float value, int token) { return u64(key_of(value)) << 32 | ~u32(token); }
DEVICE int best_token(u64 mine) { return ~u32(across_block<THREADS>(mine, Max())); }
DEVICE u64 mass_of(float score) { return u64(expf(score) * 1099511627776.0f); }

DEVICE u64 mix(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

// The candidates' total `measure`, over those whose key is at least `floor`.
template <class Measure>
DEVICE u64 total_from(const Candidate* candidates, int count, u32 floor, Measure measure) {
  u64 sum = 0;
  for (int i = threadIdx.x; i < count; i += THREADS)
    if (key_of(candidates[i].score) >= floor) sum += measure(candidates[i].score);
  return across_block<THREADS>(sum, Sum());
}

// The highest floor that still leaves `goal`, bit by bit; 0 if none does.
template <class Measure>
DEVICE u32 floor_for(const Candidate* candidates, int count, u64 goal, Measure measure) {
  u32 floor = 0;
  for (u32 bit = 1u << 31; bit; bit >>= 1)
    if (total_from(candidates, count, floor | bit, measure) >= goal) floor |= bit;
  return floor;
}

// `extras` holds the word offsets, from itself, of the batch's adjustments and masks.
KERNEL(THREADS)
sample(const float* logits, int vocabulary, const SamplingParams* params, const int* extras, float* edited,
       Candidate* candidates, int* tokens, int* host_tokens, float* probs, float* host_probs) {
  __shared__ int count;
  await_turn();
  SamplingParams draw = params[blockIdx.x];
  u64 offset = u64(blockIdx.x) * vocabulary;
  logits += offset;
  edited += offset;
  candidates += offset;
  const float* plain = logits;
  if (threadIdx.x == 0) count = 0;

  if (draw.adjustments > 0 || draw.mask >= 0) {
    const LogitAdjustment* adjustments =
        reinterpret_cast<const LogitAdjustment*>(extras + extras[0]) + draw.first_adjustment;
    const int* mask = extras + extras[1] + draw.mask * ((vocabulary + 31) / 32);
#pragma unroll 8
    for (int t = threadIdx.x; t < vocabulary; t += THREADS)
      edited[t] = draw.mask < 0 || mask[t / 32] >> t % 32 & 1 ? logits[t] : minus_infinity();
    __syncthreads();
    for (int i = threadIdx.x; i < draw.adjustments; i += THREADS) {
      float& logit = edited[adjustments[i].token];
      logit = (logit > 0 ? logit / adjustments[i].penalty : logit * adjustments[i].penalty) + adjustments[i].bias;
    }
    __syncthreads();
    logits = edited;
  }

  u64 mine = 0;
#pragma unroll 16
  for (int t = threadIdx.x; t < vocabulary; t += THREADS) mine = Max()(mine, entry(logits[t], t));
  int token = best_token(mine);
  float best = logits[token];

  if (draw.temperature > 0 && fabsf(best) < -minus_infinity()) {
    u64 beyond = 0;  // the mass out of reach
#pragma unroll 8
    for (int t = threadIdx.x; t < vocabulary; t += THREADS) {
      float score = (logits[t] - best) / draw.temperature;
      if (score >= -REACH) candidates[atomicAdd(&count, 1)] = {score, t};
      if (score < -REACH) beyond += mass_of(score);
    }
    beyond = across_block<THREADS>(beyond, Sum());

    u32 floor = 0;
    if (draw.top_k > 0 && draw.top_k < count) floor = floor_for(candidates, count, draw.top_k, [](float) { return 1; });
    if (draw.top_p < 1) {
      auto mass = [](float score) { return mass_of(score); };
      u64 total = total_from(candidates, count, floor, mass) + (draw.top_k > 0 && draw.top_k < vocabulary ? 0 : beyond);
      floor = Max()(floor, floor_for(candidates, count, Max()(u64(double(draw.top_p) * total), 1ull), mass));
    }

    constexpr u64 GOLDEN = 0x9e3779b97f4a7c15ull;
    u64 key = mix(draw.seed + GOLDEN * (draw.position + 1));
    mine = 0;
    for (int i = threadIdx.x; i < count; i += THREADS) {
      Candidate candidate = candidates[i];
      if (key_of(candidate.score) < floor || expf(candidate.score) < draw.min_p) continue;
      float uniform = (u32(mix(key + GOLDEN * (candidate.token + 1)) >> 41) + 0.5f) * (1.0f / 8388608);
      mine = Max()(mine, entry(candidate.score - logf(-logf(uniform)), candidate.token));
    }
    token = best_token(mine);
  }
  if (threadIdx.x == 0) tokens[blockIdx.x] = host_tokens[blockIdx.x] = token;

  if (probs) {
    float total = 0.0f, own = plain[token];  // a sum that overflows gives a probability of 0, as it should
#pragma unroll 16
    for (int t = threadIdx.x; t < vocabulary; t += THREADS) total += expf(plain[t] - own);
    total = across_block<THREADS>(total, Sum());
    if (threadIdx.x == 0) probs[blockIdx.x] = host_probs[blockIdx.x] = fmaxf(1.0f / total, 0.0f);
  }
}
