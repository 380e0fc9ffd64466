// Where every expert's weights lie in host memory.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "matrix.hpp"

namespace hotset {

// An expert is one contiguous blob, gate | up | down, in the file's layout. The directory owns none of them.
struct Directory {
  enum Part { kGate, kUp, kDown };

  struct Layer {
    std::array<Matrix, 3> parts;                    // the formats and shapes that the layer's experts share; no data
    std::array<size_t, 3> offsets;                  // of each part in a blob
    std::vector<const uint8_t*> blobs;              // by expert
    std::array<std::vector<float>, 3> biases = {};  // of each part, [expert][row]; or empty
    float limit = 0, slope = 0;                     // of ClampedSwiGlu, if that is the activation

    int hidden() const { return parts[kGate].columns; }
    int width() const { return parts[kGate].rows; }
    Matrix matrix(int expert, Part part) const { return parts[part].at(blobs[expert] + offsets[part]); }

    size_t expert_bytes() const {
      size_t bytes = 0;
      for (const Matrix& part : parts) bytes += part.rows * part.row_bytes;
      return bytes;
    }
  };

  std::vector<Layer> layers;
};

}  // namespace hotset
