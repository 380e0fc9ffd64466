// The experts op for a few uses, as in decoding, where a layer lasts microseconds and every exchange between cores
// shows.
//
// Each tile of an expert has a home thread, which does not depend on what else is in the call. So a thread can warm its
// rows before it is sure of the experts. One job does it all: gate and up, and then down. Each thread converts the
// intermediate rows for itself, and has the same rows of every down, so that it can also sum them.
#include <algorithm>

#include "experts/experts.hpp"

namespace hotset {

using Layer = Directory::Layer;
using enum Directory::Part;

namespace {

constexpr auto relaxed = std::memory_order_relaxed;
constexpr int kMostPieces = 8;  // tasks in a thread's share of a phase

}  // namespace

void Experts::warm(int index, std::span<const int32_t> experts) {
  const Layer& layer = directory_.layers.at(index);
  if (disk_ || std::ranges::none_of(layer.parts, &Matrix::can_prepare)) return fetch(layer, experts, nullptr);
  auto guess = to_prepare_.begin();
  for (const int32_t expert : experts) {
    if (size_t(expert) < layer.blobs.size() && guess != to_prepare_.end()) guess++->store({index, expert}, relaxed);
  }
  while (guess != to_prepare_.end()) guess++->store({}, relaxed);
  fetch(layer, experts, this);
}

void Experts::fetch(const Layer& layer, std::span<const int32_t> experts, Chore* chore) {
  Region regions[Pool::kMostRegions];
  size_t count = 0;
  warmed_.clear();
  for (const int32_t expert : experts) {
    if (size_t(expert) >= layer.blobs.size() || !layer.blobs[expert] || std::ssize(warmed_) == kMostWarmed) continue;
    warmed_.push_back(expert);
    for (const auto part : {kGate, kUp, kDown}) regions[count++] = layer.region(expert, part);
  }
  pool_.warm({regions, count}, chore);
}

bool Experts::step(int thread) noexcept {
  for (int i = 0; i < kMostPrepared; ++i) {
    const auto [layer, expert] = to_prepare_[i].load(relaxed);
    if (expert < 0) continue;
    PreparedRows& rows = desks_[thread].prepared[i];
    if (rows.step(directory_.layers[layer], expert, thread, pool_.threads(), pool_.fetcher(thread))) return true;
  }
  return false;
}

// Unless they are busy with a right guess, has the workers fetch while the host converts the inputs.
void Experts::start_fetching(const Layer& layer) {
  const auto is_warmed = [&](const Group& group) { return std::ranges::count(warmed_, group.expert) > 0; };
  if (std::ranges::none_of(groups_, is_warmed)) fetch(layer, {&groups_.front().expert, 1}, nullptr);
}

// One call's tasks. The early ones are pieces of each thread's tiles of gate and up, and the late ones of down.
class Experts::HomeRun {
 public:
  HomeRun(Experts& experts, const Layer& layer, const float* weights, int top_k, float scale, float* target,
          Target mode)
      : experts_(experts),
        layer_(layer),
        groups_(experts.groups_),
        uses_(std::ssize(experts.uses_)),
        top_k_(top_k),
        threads_(experts.pool_.threads()),
        early_(std::min<int>(groups_.size() * divide_up(layer.parts[kGate].tiles(), threads_), kMostPieces)),
        late_(std::min(divide_up(layer.parts[kDown].tiles(), 2 * threads_), kMostPieces)),
        serial_(++experts.home_runs_),
        inner_bytes_(Activations::row_bytes(layer.parts[kDown])),
        weights_(weights),
        scale_(scale),
        target_(target),
        mode_(mode) {
    experts.floats_.reserve(uses_ * padded(layer.width()));
    experts.results_.reserve(uses_ * padded(layer.hidden()));
    experts.own_inner_.reserve(threads_ * uses_ * inner_bytes_);
  }

  void run() {
    experts_.desks_[0].span.emplace("gate/up");
    experts_.pool_.run(early_ * threads_, late_ * threads_, *this);
    experts_.desks_[0].span.reset();
  }

  void operator()(int task, int thread) const {
    const bool late = task >= early_ * threads_;
    const int pieces = late ? late_ : early_, index = late ? task - early_ * threads_ : task;
    const int share = index / pieces, piece = index % pieces;
    Desk& desk = experts_.desks_[thread];
    Fetcher& fetcher = share == thread ? experts_.pool_.fetcher(thread) : desk.spare;
    if (std::exchange(desk.planned, serial_) != serial_) plan(thread);
    if (share != thread) {
      fetcher.clear();
      const auto add = [&](Bytes tile) { fetcher.add(tile); };
      late ? list_down(share, piece, add) : list_gate_up(share, piece, piece + 1, add);
    }
    if (!late) return gate_up(share, piece, thread, fetcher);
    if (std::exchange(desk.converted, serial_) != serial_) {
      if (thread == 0) desk.span.emplace("down");
      convert_inner(thread);
    }
    down(share, piece, thread, fetcher);
  }

 private:
  // Calls f(group, tile) for the tiles of gate and up in some pieces of a share.
  template <class F>
  void for_gate_up(int share, int first_piece, int stop_piece, F f) const {
    const auto home = [&](const Group& group) {
      const auto [first, stop] = Region{nullptr, 0, layer_.parts[kGate].tiles(), group.expert}.home(share, threads_);
      return std::pair(first, stop - first);
    };
    int units = 0;
    for (const Group& group : groups_) units += home(group).second;
    int from = piece_start(units, first_piece, early_), to = piece_start(units, stop_piece, early_);
    for (auto group = groups_.begin(); to > 0; ++group) {
      const auto [first, count] = home(*group);
      for (int unit = std::max(from, 0); unit < std::min(to, count); ++unit) f(*group, first + unit);
      from -= count, to -= count;
    }
  }

  std::pair<int, int> down_tiles(int share, int piece) const {
    const int tiles = layer_.parts[kDown].tiles();
    const int first = share_start(tiles, share, threads_), count = share_start(tiles, share + 1, threads_) - first;
    return {first + piece_start(count, piece, late_), first + piece_start(count, piece + 1, late_)};
  }

  // These two call f(bytes) for each tile, in the order in which they are read.
  template <class F>
  void list_gate_up(int share, int first_piece, int stop_piece, F f) const {
    for_gate_up(share, first_piece, stop_piece, [&](const Group& group, int tile) {
      for (const auto part : {kGate, kUp}) f(layer_.matrix(group.expert, part).bytes_of_tile(tile));
    });
  }

  template <class F>
  void list_down(int share, int piece, F f) const {
    const auto [first, stop] = down_tiles(share, piece);
    for (const Group& group : groups_) {
      const Matrix down = layer_.matrix(group.expert, kDown);
      for (int tile = first; tile < stop; ++tile) f(down.bytes_of_tile(tile));
    }
  }

  // Queues the weights that a thread has not warmed. It fetches them while it computes with those that it has.
  void plan(int thread) const {
    const Group& first = groups_.front();
    prefetch(experts_.gate_inputs_[first.first], Activations::row_bytes(layer_.parts[kGate]));
    Fetcher &fetcher = experts_.pool_.fetcher(thread), &warmed = experts_.desks_[thread].spare;
    std::swap(fetcher, warmed);
    fetcher.clear();
    const auto add = [&](Bytes tile) {
      if (!any_warmed_ || !warmed.has_asked(tile)) fetcher.add(tile);
    };
    list_gate_up(thread, 0, early_, add);
    for (int piece = 0; piece < late_; ++piece) list_down(thread, piece, add);
  }

  // Multiplies by a tile, and meanwhile fetches as many bytes of the queue.
  void multiply(int expert, Directory::Part part, int tile, Product product, int thread, Fetcher& fetcher) const {
    Matrix matrix = layer_.matrix(expert, part);
    const size_t bytes = kTileRows * matrix.row_bytes;
    fetcher.reach(matrix.bytes_of_tile(tile));
    for (int i = 0; matrix.can_prepare() && i < kMostPrepared; ++i) {
      if (const uint8_t* ready = experts_.desks_[thread].prepared[i].find(layer_, expert, part, tile)) {
        matrix = matrix.prepared_tile(ready);
        tile = 0;
      }
    }
    product.next = fetcher.take(bytes, matrix.tile(tile).data);
    matrix.multiply_tile(tile, product);
  }

  void gate_up(int share, int piece, int thread, Fetcher& fetcher) const {
    for_gate_up(share, piece, piece + 1, [&](const Group& group, int tile) {
      alignas(64) float products[2][kBatchRows * kTileRows];
      for (const auto part : {kGate, kUp}) {
        const void* const* inputs = &(part == kGate ? experts_.gate_inputs_ : experts_.up_inputs_)[group.first];
        multiply(group.expert, part, tile, {nullptr, inputs, group.count, products[part], kTileRows}, thread, fetcher);
      }
      experts_.activate(layer_, group, tile, products[kGate], products[kUp]);
    });
  }

  uint8_t* inner(int thread, int rank) const {
    return experts_.own_inner_.data() + (size_t(thread) * uses_ + rank) * inner_bytes_;
  }

  void convert_inner(int thread) const {
    const size_t stride = padded(layer_.width());
    const float* floats = experts_.floats_.data();
    prefetch(floats, uses_ * stride * sizeof(float));
    for (int rank = 0; rank < uses_; ++rank) {
      Activations::convert(experts_.kernels_, layer_.parts[kDown], floats + rank * stride, layer_.width(),
                           inner(thread, rank));
    }
  }

  void down(int share, int piece, int thread, Fetcher& fetcher) const {
    const auto [first, stop] = down_tiles(share, piece);
    if (first == stop) return;
    const int hidden = layer_.hidden(), column = first * kTileRows, size = std::min(stop * kTileRows, hidden) - column;
    const size_t stride = padded(hidden);
    float* results = experts_.results_.data();
    const auto place = [&](int use) { return target_ + size_t(mode_ == Target::kApart ? use : use / top_k_) * hidden; };
    for (const int use : experts_.uses_) prefetch(place(use) + column, size * sizeof(float));
    for (const Group& group : groups_) {
      const void* inputs[kBatchRows];
      for (int i = 0; i < group.count; ++i) inputs[i] = inner(thread, group.first + i);
      for (int tile = first; tile < stop; ++tile) {
        float* out = results + group.first * stride + tile * kTileRows;
        multiply(group.expert, kDown, tile, {nullptr, inputs, group.count, out, stride}, thread, fetcher);
        experts_.add_bias(layer_, kDown, group, tile, out, stride);
      }
    }
    for (int row = 0; mode_ == Target::kOverwrite && row < std::ssize(experts_.ranks_) / top_k_; ++row) {
      std::fill_n(target_ + size_t(row) * hidden + column, size, 0.0f);
    }
    for (int use = 0; use < std::ssize(experts_.ranks_); ++use) {
      const int rank = experts_.ranks_[use];
      if (rank < 0) continue;
      const float* result = results + rank * stride + column;
      if (mode_ == Target::kApart) {
        std::copy_n(result, size, place(use) + column);
      } else {
        experts_.kernels_.add_scaled(result, scale_ * weights_[use], size, place(use) + column);
      }
    }
  }

  Experts& experts_;
  const Layer& layer_;
  const std::span<const Group> groups_;
  const int uses_, top_k_, threads_;
  const int early_, late_;  // pieces in a share
  const uint64_t serial_;
  const size_t inner_bytes_;
  const float* const weights_;
  const float scale_;
  float* const target_;
  const Target mode_;
  const bool any_warmed_ = !experts_.warmed_.empty();
};

void Experts::run_at_homes(const Layer& layer, const float* weights, int top_k, float scale, float* target,
                           Target mode) {
  auto next = groups_.begin();  // warmed experts go first
  for (const int32_t expert : warmed_) {
    const auto group = std::ranges::find(next, groups_.end(), expert, &Group::expert);
    if (group != groups_.end()) std::iter_swap(group, next++);
  }
  HomeRun(*this, layer, weights, top_k, scale, target, mode).run();
  warmed_.clear();
}

}  // namespace hotset
