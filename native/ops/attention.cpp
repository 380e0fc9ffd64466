#include "ops/attention.hpp"

#include <cmath>
#include <cstring>

#include "ops/rope.hpp"

namespace hotset {
namespace {

constexpr size_t kMostSplitBytes = 32 << 20;  // of partial results
constexpr float kLargestCoded = 65000;        // so that 127 times the f16 scale is still within f16's range

// Both are as Span::out describes.
void merge(float* total, const float* part, int width) {
  const float top = std::max(total[0], part[0]), kept = std::exp(total[0] - top), added = std::exp(part[0] - top);
  total[0] = top;
  for (int i = 1; i < 2 + width; ++i) total[i] = total[i] * kept + part[i] * added;
}

// Stores a head's values as int8 and f16 scales, each `step` apart.
void store_codes(const Kernels& kernels, float* x, int width, int step, uint8_t* codes, uint8_t* scales) {
  for (int first = 0; first < width; first += 32) {
    ActivationBlock<32> block;
    for (int i = first; i < first + 32; ++i) x[i] = std::clamp(x[i], -kLargestCoded, kLargestCoded);
    kernels.quantise32(x + first, 32, &block);
    for (int i = 0; i < 32; ++i) codes[(first + i) * step] = block.codes[i];
    kernels.to_halves(&block.scale, 1, reinterpret_cast<uint16_t*>(scales) + first / 32 * step);
  }
}

// Copies one block of positions between two pages of a head, from one slot to another.
void copy_block(const ops::AttentionSpec& heads, const uint8_t* from, int source, uint8_t* to, int target) {
  const auto copy = [&](int lines, size_t bytes) {  // the page's next part, which is [lines][kPageTokens][bytes]
    const auto each_line = [&](size_t size) __attribute__((always_inline)) {
      for (int i = 0; i < lines; ++i, from += kPageTokens * bytes, to += kPageTokens * bytes) {
        std::memcpy(to + target * bytes, from + source * bytes, size);
      }
    };
    const size_t size = heads.block * bytes;  // the usual ones are spelt out, so that each copy is one move
    size == 8 ? each_line(8) : size == 4 ? each_line(4) : each_line(size);
  };
  const int width = heads.width, bytes = heads.quantised ? 1 : 2;
  copy(width, bytes);
  if (heads.quantised) copy(width / 32, 2);
  copy(1, width * bytes);
  if (heads.quantised) copy(1, width / 16);
}

}  // namespace

void Attention::store(const ops::RopeStore& op, const Batch& batch) {
  const ops::AttentionSpec& heads = op.heads;
  const int width = heads.width, group = heads.queries / heads.kv, runs = divide_up(batch.rows(), kPageTokens);
  const size_t stride = divide_up(width, 64) * 64;
  halves_.reserve(pool_.threads() * stride);
  pool_.run(heads.kv * runs, [&](int task, int thread) {
    const int head = task / runs, first = task % runs * kPageTokens;
    for (int row = first; row < std::min(batch.rows(), first + kPageTokens); ++row) {
      const auto prepare = [&](float* x, const std::optional<ops::RmsNorm>& norm) {
        if (norm) kernels_.norm(x, norm->weight.data(), norm->eps, width, x);
        rotate(x, op.angles.floats(row), op.angles.width / 2, op.adjacent);
      };
      for (int query = head * group; query < (head + 1) * group; ++query) {
        prepare(op.qkv.floats(row) + query * heads.query_stride(), op.query_norm);
      }
      float* key = op.qkv.floats(row) + heads.queries * heads.query_stride() + head * width;
      float* value = key + heads.kv * width;
      prepare(key, op.key_norm);

      const int position = batch.positions[row], slot = position % kPageTokens;
      uint8_t* keys = heads.head(heads.page_list(batch, row)[position / kPageTokens], head);
      uint8_t* values = keys + heads.head_bytes() / 2;
      if (heads.quantised) {
        const int codes = kPageTokens * width;
        store_codes(kernels_, key, width, kPageTokens, keys + slot, keys + codes + 2 * slot);
        store_codes(kernels_, value, width, 1, values + slot * width, values + codes + slot * width / 16);
      } else {
        uint16_t* halves = halves_.data() + thread * stride;
        kernels_.to_halves(key, width, halves);
        for (int i = 0; i < width; ++i) reinterpret_cast<uint16_t*>(keys)[i * kPageTokens + slot] = halves[i];
        kernels_.to_halves(value, width, reinterpret_cast<uint16_t*>(values) + slot * width);
      }
    }
  });
}

// A row that sees only some blocks is `sparse`. It reads them as if they lay end to end, from position 0.
struct Attention::Job {
  const Kernels& kernels;
  const ops::Attend& op;
  const Batch& batch;
  int group;
  size_t stride;                // of one query's partial result
  int widest = 0;               // the most queries in a tile
  uint16_t* staging = nullptr;  // for each thread, a span's pages and one more

  size_t page_halves() const { return size_t(2) * kPageTokens * op.heads.width; }
  bool sparse(int row) const { return op.blocks && (batch.positions[row] + 1) / op.heads.block > op.blocks->width; }

  // A query sees the positions from `start` up to `stop`.
  int start(int query) const {
    return op.heads.sliding_window ? std::max(stop(query) - op.heads.sliding_window, 0) : 0;
  }
  int stop(int query) const {
    const int row = query / group, length = batch.positions[row] + 1;
    return sparse(row) ? op.blocks->width * op.heads.block + length % op.heads.block : length;
  }
  int oldest_span(int query) const { return start(query) / kSpanTokens; }
  int last_span(int query) const { return (stop(query) - 1) / kSpanTokens; }

  float* place(const ops::Buffer& buffer, int size, int head, int query) const {
    return buffer.floats(query / group) + (head * group + query % group) * size;
  }

  // Page `index` of what a query sees, as f16. Unless it is stored so, it is put together in `own`, by way of `spare`.
  const uint16_t* page(int query, int head, int index, uint16_t* own, uint16_t* spare) const {
    const ops::AttentionSpec& heads = op.heads;
    const int row = query / group, block = heads.block;
    const int32_t* list = heads.page_list(batch, row);
    uint8_t* page =
        sparse(row) ? reinterpret_cast<uint8_t*>(heads.quantised ? spare : own) : heads.head(list[index], head);
    if (sparse(row)) {
      for (int at = index * kPageTokens; at < std::min(stop(query), (index + 1) * kPageTokens); at += block) {
        const int finished = (batch.positions[row] + 1) / block;
        const int chosen = at / block < op.blocks->width ? op.blocks->integers(row)[at / block] : finished;
        const int from = std::clamp(chosen, 0, batch.positions[row] / block) * block;
        copy_block(heads, heads.head(list[from / kPageTokens], head), from % kPageTokens, page, at % kPageTokens);
      }
    }
    if (!heads.quantised) return reinterpret_cast<const uint16_t*>(page);
    kernels.expand_page(page, heads.width, own);
    return own;
  }

  // Writes out[i] for each query i of the tile that sees some of the span, and returns the range of those.
  std::pair<int, int> attend(const Tile& tile, int head, int span, int thread, float* out) const {
    const float* queries[kSpanQueries];
    int hidden[kSpanQueries], visible[kSpanQueries], skipped = 0, count = 0;
    for (int query = tile.first; query < tile.first + tile.count && oldest_span(query) <= span; ++query) {
      hidden[count] = std::max(start(query) - span * kSpanTokens, 0);
      visible[count] = std::min(stop(query) - span * kSpanTokens, kSpanTokens);
      queries[count] = place(op.qkv, op.heads.query_stride(), head, query);
      ++(visible[count] > 0 ? count : skipped);
    }
    const uint16_t* pages[kSpanPages];
    uint16_t* own = staging + thread * (kSpanPages + 1) * page_halves();
    for (int i = hidden[0] / kPageTokens; i * kPageTokens < visible[count - 1]; ++i) {
      pages[i] =
          page(tile.first, head, span * kSpanPages + i, own + i * page_halves(), own + kSpanPages * page_halves());
    }
    kernels.attend({queries, hidden, visible, count, pages, op.heads.width, op.scale, out + skipped * stride, stride});
    return {skipped, skipped + count};
  }

  void finish(int head, int query, const float* total) const {
    const int width = op.heads.width;
    float* out = place(op.target, width, head, query);
    const float sink = op.sinks.empty() ? 0 : std::exp(op.sinks[head * group + query % group] - total[0]);
    const float inverse = 1 / (total[1] + sink);
    for (int i = 0; i < width; ++i) out[i] = total[2 + i] * inverse;
    if (op.heads.gated) kernels.gate(place(op.qkv, 2 * width, head, query) + width, out, width, out);
  }
};

void Attention::attend(const ops::Attend& op, const Batch& batch) {
  const size_t stride = (divide_up(op.heads.width, kWidestVector) + 1) * kWidestVector;
  Job job{kernels_, op, batch, op.heads.queries / op.heads.kv, stride};
  job.staging = halves_.reserve(pool_.threads() * (kSpanPages + 1) * job.page_halves() + kWidestVector);
  const int spans = cut_tiles(job), tiles = std::ssize(tiles_);
  const bool split = spans > tiles && tiles * op.heads.kv < 8 * pool_.threads() &&
                     sizeof(float) * stride * job.widest * spans * op.heads.kv <= kMostSplitBytes;
  split ? attend_split(job, spans) : attend_whole(job);
}

// Returns the number of spans over all tiles.
int Attention::cut_tiles(Job& job) {
  const Batch& batch = job.batch;
  tiles_.clear();
  int spans = 0;
  for (int row = 0, end = 1; row < batch.rows(); row = end++) {
    while (end < batch.rows() && batch.first_page[end] == batch.first_page[row] &&
           batch.positions[end] == batch.positions[end - 1] + 1 && !job.sparse(end)) {
      ++end;
    }
    for (int first = row * job.group; first < end * job.group; first += kSpanQueries) {
      const int count = std::min(kSpanQueries, end * job.group - first), oldest = job.oldest_span(first);
      tiles_.push_back({first, count, oldest, job.last_span(first + count - 1) + 1 - oldest, spans});
      spans += tiles_.back().spans;
      job.widest = std::max(job.widest, count);
    }
  }
  return spans;
}

// A task is a tile and a KV head.
void Attention::attend_whole(const Job& job) {
  const size_t size = job.widest * job.stride;
  const int tiles = std::ssize(tiles_), width = job.op.heads.width;
  partials_.reserve(pool_.threads() * 2 * size);
  pool_.run(job.op.heads.kv * tiles, [&](int task, int thread) {
    const Tile& tile = tiles_[task % tiles];
    const int head = task / tiles;
    float *totals = partials_.data() + thread * 2 * size, *parts = totals + size;
    int begun = job.attend(tile, head, tile.oldest, thread, totals).second;
    for (int span = tile.oldest + 1; span < tile.oldest + tile.spans; ++span) {
      const auto [first, end] = job.attend(tile, head, span, thread, parts);
      for (int i = first; i < end; ++i) {
        float *total = totals + i * job.stride, *part = parts + i * job.stride;
        i < begun ? merge(total, part, width) : void(std::copy_n(part, 2 + width, total));
      }
      begun = end;
    }
    for (int i = 0; i < tile.count; ++i) job.finish(head, tile.first + i, totals + i * job.stride);
  });
}

// With too few of those to keep the pool busy, a task is one span of one.
void Attention::attend_split(const Job& job, int spans) {
  const size_t size = job.widest * job.stride;
  const int kv = job.op.heads.kv, tiles = std::ssize(tiles_);
  float* partials = partials_.reserve(kv * spans * size);
  pool_.run(kv * spans, [&](int task, int thread) {
    const Tile& tile = std::ranges::upper_bound(tiles_, task % spans, {}, &Tile::first_span)[-1];
    job.attend(tile, task / spans, tile.oldest + task % spans - tile.first_span, thread, partials + task * size);
  });
  for_rows(pool_, kv * tiles * job.widest, spans / tiles * job.stride, [&](int index, int) {
    const int i = index % job.widest, head = index / job.widest / tiles;
    const Tile& tile = tiles_[index / job.widest % tiles];
    if (i >= tile.count) return;
    const int oldest = job.oldest_span(tile.first + i), last = job.last_span(tile.first + i);
    float* total = partials + (head * spans + tile.first_span + oldest - tile.oldest) * size + i * job.stride;
    for (int span = 1; span <= last - oldest; ++span) merge(total, total + span * size, job.op.heads.width);
    job.finish(head, tile.first + i, total);
  });
}

}  // namespace hotset
