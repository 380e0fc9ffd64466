// The choice of an instruction set at run time.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.hpp"

namespace hotset {

// The instruction sets that this build, CPU and operating system all support, slowest first.
std::vector<std::string> available_isas();

// Throws std::invalid_argument unless `isa` is available.
const Kernels& kernels_for(const std::string& isa);

}  // namespace hotset
