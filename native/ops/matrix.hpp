// Weight matrices, the activations that they take, and how their products are shared out over the pool.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <utility>

#include "kernels/kernels.hpp"
#include "system/pool.hpp"

namespace hotset {

constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

// Throws std::invalid_argument, which Python sees as ValueError.
void require(bool condition, const char* problem);

// Memory on a cache line's boundary that grows as needed, and keeps nothing when it does.
template <class T>
class Scratch {
 public:
  T* reserve(size_t count) {
    if (count > capacity_) {
      capacity_ = 0;
      data_.reset();
      data_.reset(new Line[(count * sizeof(T) + sizeof(Line) - 1) / sizeof(Line)]);
      capacity_ = count;
    }
    return data();
  }
  T* data() const { return reinterpret_cast<T*>(data_.get()); }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::unique_ptr<Line[]> data_;
  size_t capacity_ = 0;
};

// A row-major matrix, in the file's layout until it is interleaved. It owns nothing.
struct Matrix {
  Matrix(const Kernels& kernels, const std::string& format_name, const uint8_t* data, int rows, int columns);

  int tiles() const { return divide_up(rows, kTileRows); }
  const uint8_t* row(int index) const { return data + index * row_bytes; }

  Matrix relocated(const uint8_t* elsewhere) const {
    Matrix moved = *this;
    moved.data = elsewhere;
    return moved;
  }

  // Whether its tiles can be copied in a layout that is quicker to read: expanded if they can be, or else interleaved.
  bool can_prepare() const { return format->interleave && !interleaved && rows % kTileRows == 0; }

  // Writes a tile's chunk that starts at `column` to its part of `place`. Returns where the next chunk starts.
  int prepare_chunk(int index, int column, uint8_t* place) const;

  // One of its tiles, as it lies prepared at `place`.
  Matrix prepared_tile(const uint8_t* place) const {
    Matrix one = relocated(place);
    if (expanded) one.format = std::exchange(one.expanded, nullptr);
    one.rows = kTileRows;
    one.row_bytes = size_t(columns / format->block) * one.format->block_bytes;
    one.interleaved = true;
    return one;
  }

  Tile tile(int index) const {
    const int height = std::min(kTileRows, rows - index * kTileRows);
    return {row(index * kTileRows), row_bytes, height, columns, interleaved && height == kTileRows};
  }

  Bytes bytes_of_tile(int index) const { return {row(index * kTileRows), tile(index).rows * row_bytes}; }

  // Multiplies by one tile. The caller fills in the rest of `product`.
  void multiply_tile(int index, Product product) const {
    product.tile = tile(index);
    product.scale *= scale;
    format->multiply(product);
  }

  void read_row(int index, float factor, float* out) const;

  // Rewrites each whole tile of the matrices of this shape at `places`, in the layout that the kernels read fastest.
  // The memory must be writable, and from then on only an interleaved Matrix can read it.
  void interleave(Pool& pool, std::span<const uint8_t* const> places);

  // Fills a matrix of an expanded format, whose memory must be writable, with the weights of `source`.
  void expand(const Matrix& source);

  const FormatKernels* format;
  const FormatKernels* expanded = nullptr;  // the format that its tiles can be expanded to, as they now lie
  const uint8_t* data;
  int rows, columns;
  size_t row_bytes;
  bool interleaved = false;
  float scale = 1;  // of every weight
};

// Rows of activations, in each of the forms that some matrices take: floats, or int8 in blocks of 32 or 256.
class Activations {
 public:
  explicit Activations(const Kernels& kernels) : kernels_(kernels) {}

  // Forgets the rows, and reserves memory for `rows` that suit all of `matrices`.
  void reset(int rows, std::span<const Matrix> matrices);

  // Threads may set different rows at once.
  void set(int row, const float* values);

  // For a row that the caller keeps: its size in the form that a matrix takes, in whole cache lines, and its
  // conversion.
  static size_t row_bytes(const Matrix& matrix);
  static void convert(const Kernels& kernels, const Matrix& matrix, const float* values, int size, void* out);

  const void* row(int index, const Matrix& matrix) const {
    const Form& form = forms_[form_of(matrix)];
    return form.bytes.data() + index * form.stride;
  }

 private:
  enum { kFloats, kBlocks32, kBlocks256, kForms };
  struct Form {
    Scratch<uint8_t> bytes;
    size_t stride = 0;  // 0 if no matrix takes this form
  };

  static int form_of(const Matrix& matrix) {
    const int block = matrix.format->activation_block;
    return block == 1 ? kFloats : block == 32 ? kBlocks32 : kBlocks256;
  }

  const Kernels& kernels_;
  Form forms_[kForms];
  int columns_ = 0;
};

// Calls f(row, thread) for each row of about `width` values: on the pool, if there are enough to pay for it.
template <class F>
void for_rows(Pool& pool, int rows, int width, F f) {
  const int task_rows = divide_up(8192, width);
  const auto run = [&](int task, int thread) {
    for (int row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); ++row) f(row, thread);
  };
  if (rows <= task_rows) return run(0, 0);
  pool.run(divide_up(rows, task_rows), run);
}

// Where one of a share's `pieces` tasks starts, or with piece == pieces where the last ends. They shrink toward the
// share's end, where the others take from: few claims, and yet all finish together.
constexpr int piece_start(int units, int piece, int pieces) {
  const int64_t spare = std::max(units - pieces, 0);
  return std::min<int>(piece + spare * piece * (2 * pieces - piece) / (pieces * pieces), units);
}

// How far ahead of its work a thread prefetches in for_tiles.
struct Lookahead {
  int units = 1;
  size_t bytes = 0;  // of a tile: a thread asks for its first `units` at once
};

// Calls f(unit, next) for each unit of work, whose first tile of weights is tile_of(unit). `next` is the tile that the
// same thread is likely to want `ahead` of it. A thread that then has to wait fetches later(thread), a span of bytes.
template <class TileOf, class F, class Later = std::nullptr_t>
void for_tiles(Pool& pool, int units, TileOf tile_of, F f, Lookahead ahead = {}, Later later = nullptr) {
  if (units == 0) return;
  const int threads = pool.threads();
  const int pieces = std::min(divide_up(units, threads), 16);
  pool.run(pieces * threads, [&](int task, int thread) {
    const int share = task / pieces, piece = task % pieces;
    const int start = share_start(units, share, threads), stop = share_start(units, share + 1, threads);
    const int first = start + piece_start(stop - start, piece, pieces);
    const int end = start + piece_start(stop - start, piece + 1, pieces);
    const int last = (share == thread ? stop : end) - 1;
    if (piece == 0 || share != thread) {  // no earlier unit has asked for these
      for (int unit = first; unit <= std::min(first + ahead.units - 1, last); ++unit)
        prefetch(tile_of(unit), ahead.bytes);
    }
    for (int unit = first; unit < end; ++unit) f(unit, tile_of(std::min(unit + ahead.units, last)));
    if constexpr (!std::is_null_pointer_v<Later>) {
      if (task != thread * pieces) return;
      constexpr size_t kMostFetched = 128 << 10;  // half of the smallest second-level caches
      const Bytes bytes = later(thread);
      pool.fetcher(thread).clear();
      pool.fetcher(thread).add(bytes.first(std::min(bytes.size(), kMostFetched)));
    }
  });
}

}  // namespace hotset
