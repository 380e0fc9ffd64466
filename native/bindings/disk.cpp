#include "experts/disk.hpp"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "bindings/bindings.hpp"
#include "experts/experts.hpp"

namespace hotset {
namespace {

void construct(Disk* self, Experts& experts, const std::vector<nb::bytes>& paths, bool direct, Array<const float> probs,
               Array<int32_t> owner, Array<int32_t> uses, float gain, int recent_rows) {
  std::vector<std::string> names;
  for (const nb::bytes& path : paths) names.emplace_back(path.c_str(), path.size());
  const Disk::Tables tables{
      .probs = as_span(probs),
      .owner = as_span(owner),
      .uses = as_span(uses),
      .gain = gain,
      .recent_rows = recent_rows,
  };
  new (self) Disk(experts.directory(), names, direct, tables);
  experts.read_through(self);
}

void add_layer(Disk& disk, int first, int count, uintptr_t memory, size_t slot_bytes, Array<const int64_t> extents) {
  const std::span records(reinterpret_cast<const Disk::Extent*>(extents.data()), extents.size() / 2);
  disk.add_layer(first, count, pointer<uint8_t>(memory), slot_bytes, records);
}

void load(Disk& disk, int layer, const std::vector<int>& experts) {
  disk.visit(layer, experts, [](auto) {});
}

std::tuple<uint64_t, uint64_t, uint64_t, double, uint64_t, double, double> take_counters(Disk& disk) {
  const auto [uses, misses, bytes, awaited, reading, waiting, copying] = std::exchange(disk.counters, {});
  return {uses, misses, bytes, seconds(reading), awaited, seconds(waiting), seconds(copying)};
}

// Raises Python's ReadError for ours. The message holds a path, which need not be UTF-8.
void translate_read_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ReadError& error) {
    const nb::object kind = nb::module_::import_("hotset.host.errors").attr("ReadError");
    PyErr_SetObject(kind.ptr(), nb::steal(PyUnicode_DecodeFSDefault(error.what())).ptr());
  }
}

}  // namespace

void bind_disk(nb::module_& module) {
  nb::register_exception_translator(translate_read_error);
  nb::class_<Disk>(module, "Disk", "The disk tier: slots in RAM over the model's files, which `experts` reads through.")
      .def("__init__", construct, "experts"_a, "paths"_a, "direct"_a, "probs"_a.noconvert(), "owner"_a.noconvert(),
           "uses"_a.noconvert(), "gain"_a, "recent_rows"_a, nb::keep_alive<1, 2>(), nb::keep_alive<1, 5>(),
           nb::keep_alive<1, 6>(), nb::keep_alive<1, 7>())
      .def_static("padded_bytes", &Disk::padded_bytes, "nbytes"_a, "Return what a matrix takes of a slot.")
      .def_prop_ro("direct", &Disk::direct, "Whether reads bypass the page cache.")
      .def("add_layer", add_layer, "first"_a, "count"_a, "memory"_a, "slot_bytes"_a, "extents"_a,
           "Give the next layer `count` slots from `first` on. `extents` has a file and an offset for each matrix.")
      .def("load", load, "layer"_a, "experts"_a, WithoutGil(), "Read these distinct experts into RAM.")
      .def("take_counters", take_counters,
           "Return and reset: uses, misses, bytes and seconds read, the same awaited, and seconds awaiting copies.");
}

}  // namespace hotset
