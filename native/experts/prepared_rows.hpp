// One thread's rows of a guessed expert, which it rewrites while it waits, in the layout that the kernels read fastest.
//
// I-quants are expanded, and other quantised formats interleaved. Experts in RAM never change, so rows that were
// prepared for an earlier guess, or a wrong one, are still right for their expert.
#pragma once

#include <array>

#include "experts/directory.hpp"

namespace hotset {

class PreparedRows {
 public:
  // Prepares one more chunk of a tile, which takes under a microsecond. Returns false if none is left, or if `fetcher`
  // has yet to ask for that tile. Starts afresh if it held another expert's rows.
  bool step(const Directory::Layer& layer, int expert, int thread, int threads, const Fetcher& fetcher) {
    if (!holds(layer, expert)) start(layer, expert, thread, threads);
    for (const auto part : {Directory::kGate, Directory::kUp, Directory::kDown}) {
      Tiles& tiles = parts_[part];
      if (tiles.next == tiles.stop) continue;
      const Matrix matrix = layer.matrix(expert, part);
      if (tiles.column == 0 && !fetcher.has_asked(matrix.bytes_of_tile(tiles.next))) return false;
      tiles.column = matrix.prepare_chunk(tiles.next, tiles.column, tiles.place(tiles.next));
      if (tiles.column == matrix.columns) ++tiles.next, tiles.column = 0;
      return true;
    }
    return false;
  }

  // Returns that tile as it has been prepared, or null if it is not here.
  const uint8_t* find(const Directory::Layer& layer, int expert, Directory::Part part, int tile) const {
    const Tiles& tiles = parts_[part];
    return holds(layer, expert) && tiles.first <= tile && tile < tiles.next ? tiles.place(tile) : nullptr;
  }

 private:
  struct Tiles {
    int first = 0, stop = 0;
    int next = 0, column = 0;  // how far they have been prepared
    size_t tile_bytes = 0;
    Scratch<uint8_t> bytes;

    uint8_t* place(int tile) const { return bytes.data() + (tile - first) * tile_bytes; }
  };

  bool holds(const Directory::Layer& layer, int expert) const { return layer_ == &layer && expert_ == expert; }

  void start(const Directory::Layer& layer, int expert, int thread, int threads) {
    layer_ = &layer, expert_ = expert;
    for (const auto part : {Directory::kGate, Directory::kUp, Directory::kDown}) {
      const Matrix& matrix = layer.parts[part];
      const auto [first, stop] = layer.region(expert, part).home(thread, threads);
      Tiles& tiles = parts_[part];
      tiles.first = tiles.next = tiles.stop = first;
      tiles.column = 0;
      if (!matrix.can_prepare()) continue;
      tiles.stop = stop;
      tiles.tile_bytes = kTileRows * matrix.prepared_tile(nullptr).row_bytes;
      tiles.bytes.reserve((stop - first) * tiles.tile_bytes);
    }
  }

  const Directory::Layer* layer_ = nullptr;
  int expert_ = -1;
  std::array<Tiles, 3> parts_;
};

}  // namespace hotset
