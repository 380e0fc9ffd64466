// The step of experts/hot_set.py that a GPU waits for in every step, when the pool has emptied the host's caches.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <bit>
#include <vector>

#include "ops/matrix.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace hotset {
namespace {

template <class T>
using Array = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void rank_victims(Array<const float> scores, Array<const int32_t> owner, size_t first, size_t stop,
                  Array<int32_t> victims) {
  require(first + victims.size() <= stop && stop <= owner.size(), "there are not that many slots");
  std::vector<uint64_t> ranks(stop - first);
  for (size_t slot = first; slot < stop; ++slot) {
    const size_t key = owner(slot);  // the GPU may be writing it
    // No score is negative, so their bits order as they do. An empty slot comes before them all.
    const uint64_t worth = key < scores.size() ? std::bit_cast<uint32_t>(scores(key)) + uint64_t{1} : 0;
    ranks[slot - first] = worth << 32 | slot;
  }
  const auto end = ranks.begin() + victims.size();
  std::nth_element(ranks.begin(), end, ranks.end());
  std::sort(ranks.begin(), end);
  std::transform(ranks.begin(), end, victims.data(), [](uint64_t rank) { return int32_t(rank); });
}

}  // namespace

void bind_hot_set(nb::module_& module) {
  module.def("rank_victims", rank_victims, "scores"_a.noconvert(), "owner"_a.noconvert(), "first"_a, "stop"_a,
             "victims"_a.noconvert());
}

}  // namespace hotset
