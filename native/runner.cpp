#include "runner.hpp"

#include <chrono>
#include <cmath>

#include "trace.hpp"

namespace hotset {
namespace {

bool fits(const std::optional<ops::Norm>& norm, int width) { return !norm || std::ssize(norm->weight) == width; }

bool fits(const ops::Heads& heads, const ops::Buffer& qkv) {
  return heads.kv > 0 && heads.width > 0 && heads.queries > 0 && heads.queries % heads.kv == 0 && !qkv.outputs_only &&
         qkv.width == (heads.queries + 2 * heads.kv) * heads.width;
}

template <class... Buffers>
bool same_rows(const ops::Buffer& first, const Buffers&... rest) {
  return ((first.outputs_only == rest.outputs_only) && ...);
}

bool fits(const ops::Embed& op) { return op.table.columns == op.target.width && !op.target.outputs_only; }

bool fits(const ops::Project& op) {
  int width = 0;
  for (const Matrix& matrix : op.weights) {
    if (matrix.columns * (op.swiglu ? 2 : 1) != op.source.width) return false;
    width += matrix.rows;
  }
  return width > 0 && width == op.target.width && fits(op.norm, op.source.width) && !(op.norm && op.swiglu) &&
         same_rows(op.source, op.target);
}

bool fits(const ops::Angles& op) { return 2 * std::ssize(op.frequencies) == op.target.width; }

bool fits(const ops::RopeStore& op) {
  const int width = op.heads.width;
  return fits(op.heads, op.qkv) && op.angles.width <= width && fits(op.query_norm, width) && fits(op.key_norm, width);
}

bool fits(const ops::Attend& op) {
  return fits(op.heads, op.qkv) && op.target.width == op.heads.queries * op.heads.width && same_rows(op.qkv, op.target);
}

bool fits(const ops::Route& op) {
  const int width = op.source.width;
  return fits(op.norm, width) && op.router.columns == width && op.normed.width == width && op.ids.width > 0 &&
         op.ids.width <= op.router.rows && op.weights.width == op.ids.width &&
         same_rows(op.source, op.normed, op.ids, op.weights);
}

bool fits(const ops::RunExperts& op) {
  const auto& layers = op.experts->directory().layers;
  return op.layer >= 0 && op.layer < std::ssize(layers) && op.source.width == layers[op.layer].hidden() &&
         op.target.width == op.source.width && op.weights.width == op.ids.width &&
         same_rows(op.source, op.ids, op.weights, op.target);
}

bool fits(const ops::Select& op) {
  return op.source.width == op.target.width && !op.source.outputs_only && op.target.outputs_only;
}

bool fits(const ops::Sample& op) { return op.logits.outputs_only && op.tokens.outputs_only && op.tokens.width == 1; }

bool all_below(std::span<const int32_t> values, int limit) {
  return std::ranges::all_of(values, [&](int32_t value) { return value >= 0 && value < limit; });
}

// Keeps the best `count` scores' ids, best first, and gives them their softmax weights.
void choose(const float* scores, int experts, int count, bool renormalise, int32_t* ids, float* weights) {
  for (int expert = 0; expert < experts; ++expert) {
    int rank = std::min(expert, count);
    for (; rank > 0 && scores[expert] > scores[ids[rank - 1]]; --rank) {
      if (rank < count) ids[rank] = ids[rank - 1];
    }
    if (rank < count) ids[rank] = expert;
  }
  const float top = scores[ids[0]];
  float total = 0;
  for (int i = 0; i < (renormalise ? count : experts); ++i) total += std::exp(scores[renormalise ? ids[i] : i] - top);
  for (int rank = 0; rank < count; ++rank) weights[rank] = std::exp(scores[ids[rank]] - top) / total;
}

}  // namespace

void Runner::add(ops::Op op) {
  require(std::visit([](const auto& one) { return fits(one); }, op), "an op's shapes do not fit together");
  if (const auto* embed = std::get_if<ops::Embed>(&op)) vocabulary_ = std::min(vocabulary_, embed->table.rows);
  if (const auto* sample = std::get_if<ops::Sample>(&op)) {
    require(samplers_.empty(), "a plan samples only once");
    for (int thread = 0; thread < pool_.threads(); ++thread) samplers_.emplace_back(kernels_, sample->logits.width);
  }
  paged_ |= std::holds_alternative<ops::RopeStore>(op) || std::holds_alternative<ops::Attend>(op);
  ops_.push_back(std::move(op));
}

void Runner::check(const Window& window) const {
  const int rows = window.rows();
  require(std::ssize(window.tokens) <= capacity_.rows && std::ssize(window.outputs) <= capacity_.outputs,
          "the window is larger than the backend's capacity");
  require(std::ssize(window.positions) == rows && std::ssize(window.first_page) == rows &&
              window.draws.size() == window.outputs.size(),
          "the window's arrays differ in length");
  require(all_below(window.tokens, vocabulary_), "a token is outside the vocabulary");
  require(all_below(window.outputs, rows), "an output is not a row of the window");
  if (!samplers_.empty()) {
    for (const Draw& draw : window.draws) samplers_[0].check(draw, window);
  }
  if (!paged_) return;
  require(all_below(window.pages, capacity_.pages), "a page is outside the KV pool");
  for (int row = 0; row < rows; ++row) {
    const int64_t first = window.first_page[row], position = window.positions[row];
    require(first >= 0 && position >= 0 && first + position / kPageTokens < std::ssize(window.pages),
            "a position has no page");
  }
}

Runner::Cost Runner::run(const Window& window) {
  using Clock = std::chrono::steady_clock;
  auto start = Clock::now();
  check(window);
  window_ = window;
  cost_ = {};
  for (const ops::Op& op : ops_) {
    std::visit(
        [this](const auto& one) {
          const trace::Span span(typeid(one).name());
          apply(one);
        },
        op);
    double& term = std::holds_alternative<ops::RunExperts>(op) ? cost_.experts
                   : std::holds_alternative<ops::Sample>(op)   ? cost_.sampling
                                                               : cost_.dense;
    const auto end = Clock::now();
    term += std::chrono::duration<double>(end - start).count();
    start = end;
  }
  return cost_;
}

// target = (or +=) scale * [W0 x | W1 x | ...], for the rows in `activations_`.
void Runner::multiply(std::span<const Matrix> weights, int rows, const ops::Buffer& target, float scale,
                      bool accumulate) {
  inputs_.clear();
  int tiles = 0;
  for (const Matrix& matrix : weights) {
    for (int row = 0; row < rows; ++row) inputs_.push_back(activations_.row(row, matrix));
    tiles += matrix.tiles();
  }
  struct Place {
    int matrix, tile, column;
  };
  const auto locate = [&](int unit) {
    Place place{0, unit % tiles, 0};
    for (; place.tile >= weights[place.matrix].tiles(); ++place.matrix) {
      place.tile -= weights[place.matrix].tiles();
      place.column += weights[place.matrix].rows;
    }
    return place;
  };
  const auto tile_of = [&](int unit) {
    const Place place = locate(unit);
    return weights[place.matrix].row(place.tile * kTileRows);
  };
  for_tiles(pool_, divide_up(rows, kBatchRows) * tiles, tile_of, [&](int unit, const uint8_t* next) {
    const auto [matrix, tile, column] = locate(unit);
    const int first = unit / tiles * kBatchRows, count = std::min(kBatchRows, rows - first);
    float* out = target.floats(first) + column + tile * kTileRows;
    weights[matrix].multiply_tile(
        tile, {next, &inputs_[matrix * rows + first], count, out, size_t(target.width), scale, accumulate});
  });
}

void Runner::apply(const ops::Embed& op) {
  for_rows(pool_, window_.rows(), op.target.width,
           [&](int row, int) { op.table.read_row(window_.tokens[row], op.scale, op.target.floats(row)); });
}

void Runner::apply(const ops::Project& op) {
  const int count = rows(op.source), columns = op.weights[0].columns;
  const size_t stride = divide_up(columns, 32) * 32;
  activations_.reset(count, op.weights);
  floats_.reserve(pool_.threads() * stride);
  for_rows(pool_, count, columns, [&](int row, int thread) {
    float *x = op.source.floats(row), *prepared = floats_.data() + thread * stride;
    if (op.norm) kernels_.norm(x, op.norm->weight.data(), op.norm->eps, columns, prepared);
    if (op.swiglu) kernels_.swiglu(x, x + columns, columns, prepared);
    activations_.set(row, op.norm || op.swiglu ? prepared : x);
  });
  multiply(op.weights, count, op.target, op.scale, op.accumulate);
}

void Runner::apply(const ops::Angles& op) {
  const int pairs = std::ssize(op.frequencies);
  for_rows(pool_, window_.rows(), 1 + 64 * pairs, [&](int row, int) {
    float* out = op.target.floats(row);
    for (int i = 0; i < pairs; ++i) {
      const double angle = static_cast<float>(window_.positions[row]) * op.frequencies[i];
      out[i] = static_cast<float>(op.magnitude * std::cos(angle));
      out[pairs + i] = static_cast<float>(op.magnitude * std::sin(angle));
    }
  });
}

void Runner::apply(const ops::Route& op) {
  const int count = rows(op.source), width = op.source.width, experts = op.router.rows;
  const std::span router(&op.router, 1);
  activations_.reset(count, router);
  for_rows(pool_, count, width, [&](int row, int) {
    kernels_.norm(op.source.floats(row), op.norm.weight.data(), op.norm.eps, width, op.normed.floats(row));
    activations_.set(row, op.normed.floats(row));
  });
  const ops::Buffer scores{floats_.reserve(size_t(count) * experts), experts, false};
  multiply(router, count, scores, 1, false);
  for_rows(pool_, count, 16 * experts, [&](int row, int) {
    choose(scores.floats(row), experts, op.ids.width, op.renormalise, op.ids.integers(row), op.weights.floats(row));
  });
}

void Runner::apply(const ops::RunExperts& op) {
  cost_.expert_bytes += op.experts->run(op.layer, op.source.floats(0), op.ids.integers(0), op.weights.floats(0),
                                        rows(op.source), op.ids.width, op.scale, op.target.floats(0));
}

void Runner::apply(const ops::Select& op) {
  for (int output = 0; output < rows(op.target); ++output) {
    std::copy_n(op.source.floats(window_.outputs[output]), op.source.width, op.target.floats(output));
  }
}

void Runner::apply(const ops::Sample& op) {
  for_rows(pool_, rows(op.logits), op.logits.width, [&](int output, int thread) {
    *op.tokens.integers(output) = samplers_[thread].draw(op.logits.floats(output), window_.draws[output], window_);
  });
}

}  // namespace hotset
