#include "ops/matrix.hpp"

#include <cstring>
#include <stdexcept>
#include <vector>

namespace hotset {

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

Matrix::Matrix(const Kernels& kernels, const std::string& format_name, const uint8_t* data, int rows, int columns)
    : data(data), rows(rows), columns(columns) {
  const FormatKernels* end = kernels.formats + kernels.format_count;
  format = std::find_if(kernels.formats, end, [&](const FormatKernels& entry) { return format_name == entry.name; });
  require(format != end, "a matrix is in a format that has no CPU kernel");
  require(rows > 0 && columns > 0 && columns % format->block == 0, "a matrix's rows are not whole blocks");
  row_bytes = size_t(columns / format->block) * format->block_bytes;
  require(format->book == Book::kNone || codebooks[int(format->book)].loaded, "a matrix's codebook is not loaded");
  interleaved = format->expand;
  require(!interleaved || rows % kTileRows == 0, "an expanded matrix's rows are not whole tiles");
  for (const FormatKernels& entry : std::span(kernels.formats, end)) {
    if (entry.expand && entry.book == format->book && !interleaved && rows % kTileRows == 0) expanded = &entry;
  }
}

void Matrix::read_row(int index, float factor, float* out) const {
  const Tile whole = tile(index / kTileRows);
  if (whole.interleaved) return format->read_row(whole, index % kTileRows, factor * scale, out);
  // The tile is this one row over and over, since its neighbours may not even be in memory.
  format->read_row({row(index), 0, kTileRows, columns}, 0, factor * scale, out);
}

void Matrix::interleave(Pool& pool, std::span<const uint8_t* const> places) {
  if (interleaved || !format->interleave) return;
  const size_t tile_bytes = kTileRows * row_bytes;
  const int whole = rows / kTileRows;
  std::vector<uint8_t> copies(pool.threads() * tile_bytes);
  for_rows(pool, std::ssize(places) * whole, columns, [&](int unit, int thread) {
    uint8_t* tile = const_cast<uint8_t*>(places[unit / whole]) + unit % whole * tile_bytes;
    uint8_t* copy = &copies[thread * tile_bytes];
    std::memcpy(copy, tile, tile_bytes);
    format->interleave(copy, columns, 0, columns, tile);
  });
  interleaved = true;
  expanded = nullptr;
}

int Matrix::prepare_chunk(int index, int column, uint8_t* place) const {
  const int stop = std::min(column + kChunk, columns);
  Tile chunk = tile(index);
  if (!expanded) {
    format->interleave(chunk.data, columns, column, stop, place);
    return stop;
  }
  const int block = column / format->block;
  chunk.data += block * format->block_bytes;
  chunk.columns = stop - column;
  expanded->expand(chunk, place + block * kTileRows * expanded->block_bytes);
  return stop;
}

void Matrix::expand(const Matrix& source) {
  require(format == source.expanded && rows == source.rows && columns == source.columns,
          "a matrix cannot be expanded from that one");
  for (int index = 0; index < tiles(); ++index) {
    format->expand(source.tile(index), const_cast<uint8_t*>(tile(index).data));
  }
}

size_t Activations::row_bytes(const Matrix& matrix) {
  const size_t sizes[kForms] = {matrix.columns * sizeof(float), matrix.columns / 32 * sizeof(ActivationBlock<32>),
                                matrix.columns / 256 * sizeof(ActivationBlock<256>)};
  return ((sizes[form_of(matrix)] + 63) / 64 | 1) * 64;  // an odd number of lines spreads over a cache's sets
}

void Activations::convert(const Kernels& kernels, const Matrix& matrix, const float* values, int size, void* out) {
  if (form_of(matrix) == kFloats) std::memcpy(out, values, size * sizeof(float));
  if (form_of(matrix) == kBlocks32) kernels.quantise32(values, size, out);
  if (form_of(matrix) == kBlocks256) kernels.quantise256(values, size, out);
}

void Activations::reset(int rows, std::span<const Matrix> matrices) {
  columns_ = matrices.front().columns;
  for (Form& form : forms_) form.stride = 0;
  for (const Matrix& matrix : matrices) {
    Form& form = forms_[form_of(matrix)];
    form.stride = row_bytes(matrix);
    form.bytes.reserve(rows * form.stride);
  }
}

void Activations::set(int row, const float* values) {
  const auto place = [&](int form) { return forms_[form].bytes.data() + row * forms_[form].stride; };
  if (forms_[kFloats].stride) std::memcpy(place(kFloats), values, columns_ * sizeof(float));
  if (forms_[kBlocks32].stride) kernels_.quantise32(values, columns_, place(kBlocks32));
  if (forms_[kBlocks256].stride) kernels_.quantise256(values, columns_, place(kBlocks256));
}

}  // namespace hotset
