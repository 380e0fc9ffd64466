// The activation functions of Linear and of experts, as plan/ops/ defines them.
#pragma once

namespace hotset {

enum class Activation {
  kNone,
  kSwiGlu,         // [gate | up] to silu(gate) * up
  kSilu,           // of as many of the source's first values as the matrices have columns
  kClampedSwiGlu,  // for experts only
};

}  // namespace hotset
