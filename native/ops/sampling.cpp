#include "ops/sampling.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>

#include "ops/matrix.hpp"

namespace hotset {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity(), kLowest = std::numeric_limits<float>::lowest();
constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;
constexpr double kMostNoise = 16.7;  // no gumbel() is larger

// SplitMix64's finaliser.
uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

double gumbel(uint64_t hash) { return -std::log(-std::log(((hash >> 41) + 0.5) / 0x1p23)); }

// An upper bound of gumbel(hash), with no logarithm: -log(u) > 1 - u, and n leading ones leave 1 - u >= 2^-(n + 1).
double gumbel_bound(uint64_t hash) { return (std::countl_one(hash) + 1) * 0.6932; }

}  // namespace

void Sampler::check(const SamplingParams& params, const Batch& batch) const {
  require(params.temperature >= 0, "a temperature is negative or not a number");
  require(params.mask < std::ssize(batch.masks) / divide_up(vocabulary_, 32), "a draw's mask is not in the batch");
  if (params.adjustments == 0) return;
  require(params.first_adjustment >= 0 && params.adjustments > 0 &&
              params.adjustments <= std::ssize(batch.adjustments) - params.first_adjustment,
          "a draw's adjustments are not in the batch");
  for (const LogitAdjustment& adjustment : batch.adjustments.subspan(params.first_adjustment, params.adjustments)) {
    require(adjustment.token >= 0 && adjustment.token < vocabulary_, "an adjustment's token is outside the vocabulary");
  }
}

int Sampler::draw(const float* logits, const SamplingParams& params, const Batch& batch) {
  logits = adjust(logits, params, batch);
  const float top = kernels_.maximum(logits, vocabulary_);
  if (top == -kInfinity) return 0;
  const int best = kernels_.find(logits, 0, vocabulary_, top);
  if (params.temperature == 0 || top == kInfinity) return best;

  float floor = params.top_k > 0 && params.top_k < vocabulary_ ? kth_largest(logits, params.top_k) : kLowest;
  if (!(params.top_p < 1)) return noisy_best(logits, params, floor, best);

  // Top-p needs no sort. It keeps a token if those above it fall short of the wanted mass; and if it drops the winner,
  // it drops all below too, so the draw is repeated among those above. Each repeat halves the mass, on average.
  const double wanted = params.top_p * kernels_.mass(logits, vocabulary_, floor, top, params.temperature);
  for (;;) {
    const int token = noisy_best(logits, params, floor, best);
    floor = std::nextafter(logits[token], kInfinity);
    if (logits[token] == top || kernels_.mass(logits, vocabulary_, floor, top, params.temperature) < wanted)
      return token;
  }
}

const float* Sampler::adjust(const float* logits, const SamplingParams& params, const Batch& batch) {
  if (params.adjustments == 0 && params.mask < 0) return logits;
  adjusted_.assign(logits, logits + vocabulary_);
  for (int i = 0; i < params.adjustments; ++i) {
    const auto [token, penalty, bias] = batch.adjustments[params.first_adjustment + i];
    adjusted_[token] = (logits[token] > 0 ? logits[token] / penalty : logits[token] * penalty) + bias;
  }
  if (params.mask >= 0) {
    const uint32_t* mask = batch.masks.data() + size_t(params.mask) * divide_up(vocabulary_, 32);
    for (int first = 0; first < vocabulary_; first += 32) {
      for (uint32_t banned = ~*mask++; banned != 0; banned &= banned - 1) {
        if (const int token = first + std::countr_zero(banned); token < vocabulary_) adjusted_[token] = -kInfinity;
      }
    }
  }
  return adjusted_.data();
}

float Sampler::kth_largest(const float* logits, int k) {
  heap_.assign(k, kLowest);
  const auto next_candidate = [&](int from) { return kernels_.find(logits, from, vocabulary_, heap_.front()); };
  for (int token = next_candidate(0); token < vocabulary_; token = next_candidate(token + 1)) {
    std::pop_heap(heap_.begin(), heap_.end(), std::greater());
    heap_.back() = logits[token];
    std::push_heap(heap_.begin(), heap_.end(), std::greater());
  }
  return heap_.front();
}

// The token with the best score plus noise, of those at or above `floor` that pass min-p. `best` has the top logit.
int Sampler::noisy_best(const float* logits, const SamplingParams& params, float floor, int best) const {
  const uint64_t key = mix(params.seed + kGolden * (uint64_t(params.position) + 1));
  const auto hash_of = [&](int token) { return mix(key + kGolden * (token + 1)); };
  const double top = logits[best];
  const double temperature = params.temperature;
  double record = gumbel(hash_of(best));

  const double hopeless = std::max(record - kMostNoise, params.min_p > 0 ? std::log(params.min_p) - 1e-3 : -kInfinity);
  floor = std::max(floor, static_cast<float>(top + hopeless * temperature));
  for (int token = 0; token < vocabulary_; ++token) {
    if (!(logits[token] >= floor)) token = kernels_.find(logits, token, vocabulary_, floor);
    if (token == vocabulary_) break;
    const uint64_t hash = hash_of(token);
    const double score = (logits[token] - top) / temperature;
    if (score + gumbel_bound(hash) < record || std::exp(score) < params.min_p) continue;
    const double noisy = score + gumbel(hash);
    if (noisy > record || (noisy == record && token < best)) {
      record = noisy;
      best = token;
    }
  }
  return best;
}

}  // namespace hotset
