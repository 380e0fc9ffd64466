// Fills the kernels' codebooks from the tables in weights/codebooks.py.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace hotset {

// `values` is [entries, width]. Only the first call for a book writes to it, so later ones may come while kernels run.
// Callers take turns (they hold the GIL). Throws std::invalid_argument if the table is not what the kernels expect.
void load_codebook(const std::string& name, std::span<const int8_t> values);

}  // namespace hotset
