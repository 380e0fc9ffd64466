#include "experts/experts.hpp"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ops/codebooks.hpp"
#include "system/isa.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace hotset {
namespace {

template <class T>
using Rows = nb::ndarray<T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void add_layer(Experts& experts, const std::array<std::string, 3>& formats, int hidden, int width,
               const std::array<size_t, 3>& offsets, const std::vector<uintptr_t>& blobs) {
  const Kernels& kernels = experts.kernels();
  Directory::Layer layer{
      {Matrix(kernels, formats[0], nullptr, width, hidden), Matrix(kernels, formats[1], nullptr, width, hidden),
       Matrix(kernels, formats[2], nullptr, hidden, width)},
      offsets,
      {}};
  for (const uintptr_t blob : blobs) layer.blobs.push_back(reinterpret_cast<const uint8_t*>(blob));
  experts.directory().layers.push_back(std::move(layer));
}

void set_biases(Experts& experts, size_t index, const std::array<Rows<const float>, 3>& biases) {
  Directory::Layer& layer = experts.directory().layers.at(index);
  for (int part = 0; part < 3; ++part) {
    require(biases[part].size() == layer.blobs.size() * layer.parts[part].rows, "a bias does not fit its experts");
    layer.biases[part].assign(biases[part].data(), biases[part].data() + biases[part].size());
  }
}

void set_clamp(Experts& experts, size_t index, float limit, float slope) {
  Directory::Layer& layer = experts.directory().layers.at(index);
  layer.limit = limit;
  layer.slope = slope;
}

size_t run(Experts& experts, size_t layer, Rows<const float> x, Rows<const int32_t> ids, Rows<const float> weights,
           float scale, Rows<float> target) {
  const auto& layers = experts.directory().layers;
  require(layer < layers.size(), "there is no such layer of experts");
  const size_t rows = x.shape(0), hidden = layers[layer].hidden(), top_k = ids.shape(1);
  const auto is = [&](const auto& array, size_t width) { return array.shape(0) == rows && array.shape(1) == width; };
  require(is(x, hidden) && is(target, hidden) && is(ids, top_k) && is(weights, top_k), "the arrays' shapes differ");
  nb::gil_scoped_release released;
  return experts.run(layer, x.data(), ids.data(), weights.data(), rows, top_k, scale, target.data());
}

void copy(Experts& experts, size_t index, const std::vector<int>& ids, Rows<uint8_t> target) {
  const Directory::Layer& layer = experts.directory().layers.at(index);
  require(target.shape(0) == ids.size() && target.shape(1) >= layer.offsets[2] + layer.part_bytes(2) &&
              std::ranges::all_of(ids, [&](size_t id) { return id < layer.blobs.size(); }),
          "the experts do not fit the target");
  nb::gil_scoped_release released;
  experts.copy(index, ids, target.data(), target.shape(1));
}

}  // namespace

void bind_experts(nb::module_& module) {
  module.def("available_isas", available_isas);
  module.def("load_codebook", [](const std::string& name, Rows<const int8_t> table) {
    load_codebook(name, {table.data(), table.size()});
  });
  nb::class_<Experts>(module, "Experts")
      .def(
          "__init__",
          [](Experts* self, Pool& pool, const std::string& isa) { new (self) Experts(pool, kernels_for(isa)); },
          "pool"_a, "isa"_a, nb::keep_alive<1, 2>())
      .def_ro_static("SLAB_USES", &Experts::kSlabUses)
      .def("add_layer", add_layer, "formats"_a, "hidden"_a, "width"_a, "offsets"_a, "blobs"_a)
      .def("interleave", &Experts::interleave, nb::call_guard<nb::gil_scoped_release>())
      .def("copy", copy, "layer"_a, "experts"_a, "target"_a.noconvert())
      .def("set_biases", set_biases, "layer"_a, "biases"_a)
      .def("set_clamp", set_clamp, "layer"_a, "limit"_a, "slope"_a)
      .def("run", run, "layer"_a, "x"_a, "ids"_a, "weights"_a, "scale"_a, "target"_a.noconvert());
}

}  // namespace hotset
