#include "experts/disk.hpp"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "experts/experts.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace hotset {
namespace {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

void construct(Disk* self, Experts& experts, const std::vector<nb::bytes>& paths, bool direct, Array<const float> probs,
               Array<int32_t> owner, Array<int32_t> uses, float gain, int recent_rows) {
  std::vector<std::string> names;
  for (const nb::bytes& path : paths) names.emplace_back(path.c_str(), path.size());
  new (self)
      Disk(experts.directory(), names, direct,
           {{probs.data(), probs.size()}, {owner.data(), owner.size()}, {uses.data(), uses.size()}, gain, recent_rows});
  experts.read_through(self);
}

void add_layer(Disk& disk, int first, int count, uintptr_t memory, size_t slot_bytes, Array<const int64_t> extents) {
  disk.add_layer(first, count, reinterpret_cast<uint8_t*>(memory), slot_bytes,
                 {reinterpret_cast<const Disk::Extent*>(extents.data()), extents.size() / 2});
}

std::tuple<uint64_t, uint64_t, uint64_t, double, uint64_t, double, double> take_counters(Disk& disk) {
  const auto [uses, misses, bytes, awaited, reading, waiting, copying] = std::exchange(disk.counters, {});
  const auto seconds = [](std::chrono::duration<double> time) { return time.count(); };
  return {uses, misses, bytes, seconds(reading), awaited, seconds(waiting), seconds(copying)};
}

// Paths need not be UTF-8.
void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ReadError& error) {
    const nb::object kind = nb::module_::import_("hotset.host.errors").attr("ReadError");
    PyErr_SetObject(kind.ptr(), nb::steal(PyUnicode_DecodeFSDefault(error.what())).ptr());
  }
}

}  // namespace

void bind_disk(nb::module_& module) {
  nb::register_exception_translator(translate);
  nb::class_<Disk>(module, "Disk")
      .def("__init__", construct, "experts"_a, "paths"_a, "direct"_a, "probs"_a.noconvert(), "owner"_a.noconvert(),
           "uses"_a.noconvert(), "gain"_a, "recent_rows"_a, nb::keep_alive<1, 2>(), nb::keep_alive<1, 5>(),
           nb::keep_alive<1, 6>(), nb::keep_alive<1, 7>())
      .def_static("room_for", &Disk::room_for)
      .def_prop_ro("direct", &Disk::direct)
      .def("add_layer", add_layer, "first"_a, "count"_a, "memory"_a, "slot_bytes"_a, "extents"_a)
      .def(
          "load",
          [](Disk& disk, int layer, const std::vector<int>& experts) { disk.visit(layer, experts, [](auto) {}); },
          nb::call_guard<nb::gil_scoped_release>())
      .def("take_counters", take_counters);
}

}  // namespace hotset
