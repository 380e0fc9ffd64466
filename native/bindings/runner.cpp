#include "runner.hpp"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "isa.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace hotset {
namespace {

template <class T>
using Array = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;

template <class T, class Stored>
std::span<const T> view(const Array<Stored>& array) {
  require(array.nbytes() % sizeof(T) == 0, "an array does not hold whole records");
  return {reinterpret_cast<const T*>(array.data()), array.nbytes() / sizeof(T)};
}

std::tuple<double, double, double, size_t> run(Runner& runner, Array<int32_t> tokens, Array<int32_t> positions,
                                               Array<int32_t> first_page, Array<int32_t> pages, Array<int32_t> outputs,
                                               Array<uint8_t> draws, Array<uint8_t> edits, Array<uint32_t> masks) {
  const Window window{view<int32_t>(tokens), view<int32_t>(positions), view<int32_t>(first_page),
                      view<int32_t>(pages),  view<int32_t>(outputs),   view<Draw>(draws),
                      view<Edit>(edits),     view<uint32_t>(masks)};
  nb::gil_scoped_release released;
  const Runner::Cost cost = runner.run(window);
  return {cost.experts, cost.dense, cost.sampling, cost.expert_bytes};
}

// A method that takes an op's fields, in order.
template <class Op, class... Fields>
void add(Runner& runner, Fields... fields) {
  runner.add(Op{std::move(fields)...});
}

}  // namespace

void bind_runner(nb::module_& module) {
  using namespace ops;
  using MaybeNorm = std::optional<Norm>;

  nb::class_<Buffer>(module, "Buffer")
      .def("__init__", [](Buffer* self, uintptr_t address, int width, bool outputs_only) {
        new (self) Buffer{reinterpret_cast<void*>(address), width, outputs_only};
      });
  nb::class_<Norm>(module, "Norm").def("__init__", [](Norm* self, Array<float> weight, float eps) {
    new (self) Norm{{weight.data(), weight.data() + weight.size()}, eps};
  });
  nb::class_<Heads>(module, "Heads")
      .def("__init__", [](Heads* self, uintptr_t address, size_t page_bytes, int queries, int kv, int width) {
        new (self) Heads{reinterpret_cast<uint8_t*>(address), page_bytes, queries, kv, width};
      });
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__",
           [](Matrix* self, Runner& runner, const std::string& format, uintptr_t address, int rows, int columns) {
             new (self) Matrix(runner.kernels(), format, reinterpret_cast<const uint8_t*>(address), rows, columns);
           })
      .def(
          "interleave", [](Matrix& self, Pool& pool) { self.interleave(pool, {&self.data, 1}); },
          nb::call_guard<nb::gil_scoped_release>());

  nb::class_<Runner>(module, "Runner")
      .def(
          "__init__",
          [](Runner* self, Pool& pool, const std::string& isa, int rows, int outputs, int pages) {
            new (self) Runner(pool, kernels_for(isa), {rows, outputs, pages});
          },
          nb::keep_alive<1, 2>())
      .def("embed", add<Embed, Matrix, Buffer, float>)
      .def("project", add<Project, Buffer, Buffer, std::vector<Matrix>, MaybeNorm, bool, float, bool>, "source"_a,
           "target"_a, "weights"_a, "norm"_a.none(), "swiglu"_a, "scale"_a, "accumulate"_a)
      .def("angles", add<Angles, std::vector<float>, float, Buffer>)
      .def("rope_store", add<RopeStore, Buffer, Buffer, Heads, bool, MaybeNorm, MaybeNorm>, "qkv"_a, "angles"_a,
           "heads"_a, "adjacent"_a, "query_norm"_a.none(), "key_norm"_a.none())
      .def("attend", add<Attend, Buffer, Buffer, Heads, float>)
      .def("route", add<Route, Buffer, Norm, Matrix, Buffer, Buffer, Buffer, bool>)
      .def("experts", add<RunExperts, Experts*, int, Buffer, Buffer, Buffer, Buffer, float>, nb::keep_alive<1, 2>())
      .def("select", add<Select, Buffer, Buffer>)
      .def("sample", add<Sample, Buffer, Buffer>)
      .def("run", run);
}

}  // namespace hotset
