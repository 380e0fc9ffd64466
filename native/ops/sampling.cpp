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
constexpr double kMostNoise = 16.7;

uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

double gumbel(uint64_t hash) { return -std::log(-std::log(((hash >> 41) + 0.5) / 0x1p23)); }

// At least gumbel(hash), with no logarithm: -log(u) > 1 - u, and n leading ones leave 1 - u at least 2^-(n + 1).
double gumbel_bound(uint64_t hash) { return (std::countl_one(hash) + 1) * 0.6932; }

}  // namespace

void Sampler::check(const SamplingParams& draw, const Batch& batch) const {
  require(draw.temperature >= 0, "a temperature is negative or not a number");
  require(draw.mask < std::ssize(batch.masks) / divide_up(size_, 32), "a draw's mask is not in the batch");
  if (draw.adjustments == 0) return;
  require(draw.first_adjustment >= 0 && draw.adjustments > 0 &&
              draw.adjustments <= std::ssize(batch.adjustments) - draw.first_adjustment,
          "a draw's adjustments are not in the batch");
  for (const LogitAdjustment& edit : batch.adjustments.subspan(draw.first_adjustment, draw.adjustments)) {
    require(edit.token >= 0 && edit.token < size_, "an edit's token is outside the vocabulary");
  }
}

int Sampler::draw(const float* logits, const SamplingParams& draw, const Batch& batch) {
  logits = edit(logits, draw, batch);
  const float top = kernels_.maximum(logits, size_);
  if (top == -kInfinity) return 0;
  const int best = kernels_.find(logits, 0, size_, top);
  if (draw.temperature == 0 || top == kInfinity) return best;

  float floor = draw.top_k > 0 && draw.top_k < size_ ? kth_largest(logits, draw.top_k) : kLowest;
  if (!(draw.top_p < 1)) return noisy_best(logits, draw, floor, best);

  // Top-p needs no sort. It keeps a token if those above it fall short of the wanted mass; and if it drops the winner,
  // it drops all below too, so the draw is repeated among those above. Each repeat halves the mass, on average.
  const double wanted = draw.top_p * kernels_.mass(logits, size_, floor, top, draw.temperature);
  for (;;) {
    const int token = noisy_best(logits, draw, floor, best);
    floor = std::nextafter(logits[token], kInfinity);
    if (logits[token] == top || kernels_.mass(logits, size_, floor, top, draw.temperature) < wanted) return token;
  }
}

const float* Sampler::edit(const float* logits, const SamplingParams& draw, const Batch& batch) {
  if (draw.adjustments == 0 && draw.mask < 0) return logits;
  edited_.assign(logits, logits + size_);
  for (int i = 0; i < draw.adjustments; ++i) {
    const auto [token, penalty, bias] = batch.adjustments[draw.first_adjustment + i];
    edited_[token] = (logits[token] > 0 ? logits[token] / penalty : logits[token] * penalty) + bias;
  }
  if (draw.mask >= 0) {
    const uint32_t* mask = batch.masks.data() + size_t(draw.mask) * divide_up(size_, 32);
    for (int first = 0; first < size_; first += 32) {
      for (uint32_t banned = ~*mask++; banned != 0; banned &= banned - 1) {
        if (const int token = first + std::countr_zero(banned); token < size_) edited_[token] = -kInfinity;
      }
    }
  }
  return edited_.data();
}

float Sampler::kth_largest(const float* logits, int k) {
  heap_.assign(k, kLowest);
  for (int token = 0; (token = kernels_.find(logits, token, size_, heap_.front())) < size_; ++token) {
    std::pop_heap(heap_.begin(), heap_.end(), std::greater());
    heap_.back() = logits[token];
    std::push_heap(heap_.begin(), heap_.end(), std::greater());
  }
  return heap_.front();
}

// The token with the best score plus noise, of those at or above `floor` that pass min-p. `best` has the top logit.
int Sampler::noisy_best(const float* logits, const SamplingParams& draw, float floor, int best) const {
  const uint64_t key = mix(draw.seed + kGolden * (uint64_t(draw.position) + 1));
  const auto hash_of = [&](int token) { return mix(key + kGolden * (token + 1)); };
  const double top = logits[best], temperature = draw.temperature;
  double record = gumbel(hash_of(best));

  const double hopeless = std::max(record - kMostNoise, draw.min_p > 0 ? std::log(draw.min_p) - 1e-3 : -kInfinity);
  floor = std::max(floor, static_cast<float>(top + hopeless * temperature));
  for (int token = 0; token < size_; ++token) {
    if (!(logits[token] >= floor) && (token = kernels_.find(logits, token, size_, floor)) == size_) break;
    const uint64_t hash = hash_of(token);
    const double score = (logits[token] - top) / temperature;
    if (score + gumbel_bound(hash) < record || std::exp(score) < draw.min_p) continue;
    const double noisy = score + gumbel(hash);
    if (noisy > record || (noisy == record && token < best)) {
      record = noisy;
      best = token;
    }
  }
  return best;
}

}  // namespace hotset
