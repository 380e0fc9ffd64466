#include "attention.hpp"

#include <cmath>

namespace hotset {
namespace {

constexpr size_t kMostSplitBytes = 32 << 20;  // of partial results

void rotate(float* x, const float* angles, int pairs, bool adjacent) {
  const auto turn = [&](int pair, float& first, float& second) {
    const float a = first, b = second, cosine = angles[pair], sine = angles[pairs + pair];
    first = a * cosine - b * sine;
    second = a * sine + b * cosine;
  };
  if (adjacent) {
    for (int i = 0; i < pairs; ++i) turn(i, x[2 * i], x[2 * i + 1]);
  } else {
    for (int i = 0; i < pairs; ++i) turn(i, x[i], x[pairs + i]);
  }
}

// Both are as Span::out describes.
void merge(float* total, const float* part, int width) {
  const float top = std::max(total[0], part[0]), kept = std::exp(total[0] - top), added = std::exp(part[0] - top);
  total[0] = top;
  for (int i = 1; i < 2 + width; ++i) total[i] = total[i] * kept + part[i] * added;
}

}  // namespace

void Attention::store(const ops::RopeStore& op, const Window& window) {
  const ops::Heads& heads = op.heads;
  const int width = heads.width, group = heads.queries / heads.kv, runs = divide_up(window.rows(), kPageTokens);
  const size_t stride = divide_up(width, 64) * 64;
  halves_.reserve(pool_.threads() * stride);
  pool_.run(heads.kv * runs, [&](int task, int thread) {
    const int head = task / runs, first = task % runs * kPageTokens;
    for (int row = first; row < std::min(window.rows(), first + kPageTokens); ++row) {
      const auto prepare = [&](int index, const std::optional<ops::Norm>& norm) {
        float* x = op.qkv.floats(row) + index * width;
        if (norm) kernels_.norm(x, norm->weight.data(), norm->eps, width, x);
        rotate(x, op.angles.floats(row), op.angles.width / 2, op.adjacent);
        return x;
      };
      for (int query = head * group; query < (head + 1) * group; ++query) prepare(query, op.query_norm);
      const float* key = prepare(heads.queries + head, op.key_norm);

      const int position = window.positions[row], slot = position % kPageTokens;
      uint16_t* page = heads.head(window.pages[window.first_page[row] + position / kPageTokens], head);
      uint16_t* halves = halves_.data() + thread * stride;
      kernels_.to_halves(key, width, halves);
      for (int i = 0; i < width; ++i) page[i * kPageTokens + slot] = halves[i];
      kernels_.to_halves(key + heads.kv * width, width, page + (kPageTokens + slot) * width);
    }
  });
}

struct Attention::Job {
  const Kernels& kernels;
  const ops::Attend& op;
  const Window& window;
  int group;
  size_t stride;   // of one query's partial result
  int widest = 0;  // the most queries in a tile

  int position(int query) const { return window.positions[query / group]; }
  float* place(const ops::Buffer& buffer, int head, int query) const {
    return buffer.floats(query / group) + (head * group + query % group) * op.heads.width;
  }

  // Writes out[i] for each query i of the tile that reaches the span, and returns the first such i.
  int attend(const Tile& tile, int head, int span, float* out) const {
    const float* queries[kSpanQueries];
    int visible[kSpanQueries], count = 0;
    for (int query = tile.first; query < tile.first + tile.count; ++query) {
      visible[count] = std::min(position(query) + 1 - span * kSpanTokens, kSpanTokens);
      queries[count] = place(op.qkv, head, query);
      count += visible[count] > 0;
    }
    const uint16_t* pages[kSpanPages];
    const int32_t* list = &window.pages[window.first_page[tile.first / group] + span * kSpanPages];
    for (int i = 0; i * kPageTokens < visible[count - 1]; ++i) pages[i] = op.heads.head(list[i], head);
    const int skipped = tile.count - count;
    kernels.attend({queries, visible, count, pages, op.heads.width, op.scale, out + skipped * stride, stride});
    return skipped;
  }

  void finish(int head, int query, const float* total) const {
    float* out = place(op.target, head, query);
    const float inverse = 1 / total[1];
    for (int i = 0; i < op.heads.width; ++i) out[i] = total[2 + i] * inverse;
  }
};

void Attention::attend(const ops::Attend& op, const Window& window) {
  const size_t stride = (divide_up(op.heads.width, kWidestVector) + 1) * kWidestVector;
  Job job{kernels_, op, window, op.heads.queries / op.heads.kv, stride};
  const int spans = cut_tiles(window, job.group), tiles = std::ssize(tiles_);
  for (const Tile& tile : tiles_) job.widest = std::max(job.widest, tile.count);
  const bool split = spans > tiles && tiles * op.heads.kv < 8 * pool_.threads() &&
                     sizeof(float) * stride * job.widest * spans * op.heads.kv <= kMostSplitBytes;
  split ? attend_split(job, spans) : attend_whole(job);
}

// Returns the number of spans over all tiles.
int Attention::cut_tiles(const Window& window, int group) {
  tiles_.clear();
  int spans = 0;
  for (int row = 0, end = 1; row < window.rows(); row = end++) {
    while (end < window.rows() && window.first_page[end] == window.first_page[row] &&
           window.positions[end] == window.positions[end - 1] + 1) {
      ++end;
    }
    for (int first = row * group; first < end * group; first += kSpanQueries) {
      const int count = std::min(kSpanQueries, end * group - first);
      tiles_.push_back({first, count, window.positions[(first + count - 1) / group] / kSpanTokens + 1, spans});
      spans += tiles_.back().spans;
    }
  }
  return spans;
}

// A task is a tile and a KV head.
void Attention::attend_whole(const Job& job) {
  const size_t size = job.widest * job.stride;
  const int tiles = std::ssize(tiles_);
  partials_.reserve(pool_.threads() * 2 * size);
  pool_.run(job.op.heads.kv * tiles, [&](int task, int thread) {
    const Tile& tile = tiles_[task % tiles];
    const int head = task / tiles;
    float *totals = partials_.data() + thread * 2 * size, *parts = totals + size;
    job.attend(tile, head, 0, totals);
    for (int span = 1; span < tile.spans; ++span) {
      for (int i = job.attend(tile, head, span, parts); i < tile.count; ++i) {
        merge(totals + i * job.stride, parts + i * job.stride, job.op.heads.width);
      }
    }
    for (int i = 0; i < tile.count; ++i) job.finish(head, tile.first + i, totals + i * job.stride);
  });
}

// With too few of those to keep the pool busy, a task is one span of one.
void Attention::attend_split(const Job& job, int spans) {
  const size_t size = job.widest * job.stride;
  const int kv = job.op.heads.kv, tiles = std::ssize(tiles_);
  float* partials = partials_.reserve(kv * spans * size);
  pool_.run(kv * spans, [&](int task, int) {
    const Tile& tile = std::ranges::upper_bound(tiles_, task % spans, {}, &Tile::first_span)[-1];
    job.attend(tile, task / spans, task % spans - tile.first_span, partials + task * size);
  });
  for_rows(pool_, kv * tiles * job.widest, spans / tiles * job.stride, [&](int index, int) {
    const int i = index % job.widest, head = index / job.widest / tiles;
    const Tile& tile = tiles_[index / job.widest % tiles];
    if (i >= tile.count) return;
    float* total = partials + (head * spans + tile.first_span) * size + i * job.stride;
    for (int span = 1; span <= job.position(tile.first + i) / kSpanTokens; ++span) {
      merge(total, total + span * size, job.op.heads.width);
    }
    job.finish(head, tile.first + i, total);
  });
}

}  // namespace hotset
