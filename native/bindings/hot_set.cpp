// Ranks the hot set's slots for eviction. It is native because a GPU waits for it in every step, when the pool has
// emptied the host's caches.
#include <algorithm>
#include <bit>
#include <vector>

#include "bindings/bindings.hpp"
#include "ops/matrix.hpp"

namespace hotset {
namespace {

void rank_victims(Array1d<const float> scores, Array1d<const int32_t> owner, size_t first, size_t stop,
                  Array1d<int32_t> victims) {
  require(first + victims.size() <= stop && stop <= owner.size(), "there are not that many slots");
  std::vector<uint64_t> ranks(stop - first);
  for (size_t slot = first; slot < stop; ++slot) {
    const size_t key = owner(slot);  // the GPU may be writing it
    // No score is negative, so their bits order as they do. An empty slot comes before them all.
    const uint64_t score_bits = key < scores.size() ? std::bit_cast<uint32_t>(scores(key)) + uint64_t{1} : 0;
    ranks[slot - first] = score_bits << 32 | slot;
  }
  const auto end = ranks.begin() + victims.size();
  std::nth_element(ranks.begin(), end, ranks.end());
  std::sort(ranks.begin(), end);
  std::transform(ranks.begin(), end, victims.data(), [](uint64_t rank) { return int32_t(rank); });
}

}  // namespace

void bind_hot_set(nb::module_& module) {
  module.def("rank_victims", rank_victims, "scores"_a.noconvert(), "owner"_a.noconvert(), "first"_a, "stop"_a,
             "victims"_a.noconvert(),
             "Fill `victims` with those of slots `first` to `stop` whose owners score least, the least first.");
}

}  // namespace hotset
