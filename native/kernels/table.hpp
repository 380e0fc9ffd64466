// Every kernel, over the vector layer that was included before this.
#pragma once

#include "attention.hpp"
#include "elementwise.hpp"
#include "floating.hpp"
#include "quantised.hpp"

namespace hotset {
namespace {

constexpr FormatKernels kFormats[] = {
    Floating<F32>::named("F32"),           Floating<F16>::named("F16"),    Floating<BF16>::named("BF16"),
    Quantised<Q8_0>::named("Q8_0"),        Quantised<Q4_0>::named("Q4_0"), Quantised<NibblesK<4>>::named("Q4_K"),
    Quantised<NibblesK<5>>::named("Q5_K"), Quantised<Q6_K>::named("Q6_K"),
};

constexpr Kernels kTable = {
    .formats = kFormats,
    .format_count = sizeof kFormats / sizeof kFormats[0],
    .quantise32 = quantise<32>,
    .quantise256 = quantise<256>,
    .norm = norm,
    .swiglu = swiglu,
    .add_scaled = add_scaled,
    .to_halves = to_halves,
    .attend = attend,
    .maximum = maximum,
    .find = find,
    .mass = mass,
};

}  // namespace
}  // namespace hotset
