#include "runner/runner.hpp"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "system/isa.hpp"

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

using Cost = std::tuple<double, double, double, size_t>;

std::optional<Cost> run(Runner& runner, Array<int32_t> tokens, Array<int32_t> positions, Array<int32_t> first_page,
                        Array<int32_t> pages, Array<int32_t> outputs, Array<uint8_t> params, Array<uint8_t> adjustments,
                        Array<uint32_t> masks, Array<int32_t> sliding_pages, Array<uint8_t> runs, Array<float> ngrams,
                        Array<int32_t> sources, bool draft) {
  const Batch batch{view<int32_t>(tokens),
                    view<int32_t>(positions),
                    view<int32_t>(first_page),
                    view<int32_t>(pages),
                    view<int32_t>(outputs),
                    view<SamplingParams>(params),
                    view<LogitAdjustment>(adjustments),
                    view<uint32_t>(masks),
                    view<int32_t>(sliding_pages),
                    view<Run>(runs),
                    view<float>(ngrams),
                    view<int32_t>(sources)};
  nb::gil_scoped_release released;
  const std::optional<Runner::Cost> cost = runner.run(batch, draft);
  if (!cost) return std::nullopt;
  return Cost{cost->experts, cost->dense, cost->sampling, cost->expert_bytes};
}

// A method that takes an op's fields, in order.
template <class Op, class... Fields>
void add(Runner& runner, Fields... fields) {
  runner.add(Op{std::move(fields)...});
}

}  // namespace

void bind_runner(nb::module_& module) {
  using namespace ops;
  using MaybeNorm = std::optional<RmsNorm>;
  using MaybeBuffer = std::optional<Buffer>;

  nb::class_<Buffer>(module, "Buffer")
      .def("__init__", [](Buffer* self, uintptr_t address, int width, bool outputs_only, int repeats) {
        new (self) Buffer{reinterpret_cast<void*>(address), width, outputs_only, repeats};
      });
  nb::class_<RmsNorm>(module, "RmsNorm").def("__init__", [](RmsNorm* self, Array<float> weight, float eps) {
    new (self) RmsNorm{{weight.data(), weight.data() + weight.size()}, eps};
  });
  nb::class_<Rope>(module, "Rope").def(nb::init<Vector, float>());
  nb::class_<AttentionSpec>(module, "AttentionSpec")
      .def("__init__", [](AttentionSpec* self, uintptr_t address, size_t page_bytes, int queries, int kv, int width,
                          int sliding_window, bool gated, bool quantised, int index_width, int block) {
        auto* data = reinterpret_cast<uint8_t*>(address);
        new (self)
            AttentionSpec{data, page_bytes, queries, kv, width, sliding_window, gated, quantised, index_width, block};
      });
  nb::class_<Slots>(module, "Slots").def("__init__", [](Slots* self, uintptr_t address, size_t stride) {
    new (self) Slots{reinterpret_cast<uint8_t*>(address), stride};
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
          [](Runner* self, Pool& pool, const std::string& isa, int rows, int outputs, int pages, int sliding_pages,
             int states) { new (self) Runner(pool, kernels_for(isa), {rows, outputs, pages, sliding_pages, states}); },
          nb::keep_alive<1, 2>())
      .def("embed", add<Embed, Matrix, Buffer, float>)
      .def("begin_draft", &Runner::begin_draft)
      .def("project",
           add<Linear, Buffer, Buffer, std::vector<Matrix>, MaybeNorm, bool, bool, float, bool, Vector, MaybeBuffer>,
           "source"_a, "target"_a, "weights"_a, "norm"_a.none(), "swiglu"_a, "silu"_a, "scale"_a, "accumulate"_a,
           "bias"_a, "row_scales"_a.none())
      .def("angles", add<Angles, Rope, Buffer>)
      .def("rope_store", add<RopeStore, Buffer, Buffer, AttentionSpec, bool, MaybeNorm, MaybeNorm>, "qkv"_a, "angles"_a,
           "heads"_a, "adjacent"_a, "query_norm"_a.none(), "key_norm"_a.none())
      .def("attend", add<Attend, Buffer, Buffer, AttentionSpec, float, Vector, MaybeBuffer>, "qkv"_a, "target"_a,
           "heads"_a, "scale"_a, "sinks"_a, "blocks"_a.none())
      .def("route",
           add<Route, Buffer, MaybeNorm, Matrix, Buffer, Buffer, Buffer, bool, int, Vector, Vector, MaybeBuffer>,
           "source"_a, "norm"_a.none(), "router"_a, "normed"_a, "ids"_a, "weights"_a, "renormalise"_a, "gating"_a,
           "bias"_a, "shared_gate"_a, "shared_weight"_a.none())
      .def("experts", add<RunExperts, Experts*, int, Buffer, Buffer, Buffer, Buffer, float>, nb::keep_alive<1, 2>())
      .def("select", add<GatherOutputs, Buffer, Buffer>)
      .def("sample", add<Sample, Buffer, Buffer, MaybeBuffer>, "logits"_a, "tokens"_a, "probs"_a.none())
      .def("normalise", add<Normalise, Buffer, Buffer, RmsNorm, int>)
      .def("add", add<Add, Buffer, Buffer, MaybeNorm, MaybeBuffer, bool>, "source"_a, "target"_a, "norm"_a.none(),
           "gates"_a.none(), "accumulate"_a)
      .def("mix", add<HyperMix, Buffer, Buffer, Buffer>)
      .def("lookup", add<NgramEmbed, Buffer>)
      .def("recall", add<PleGate, Buffer, Buffer, Buffer, RmsNorm, RmsNorm, RmsNorm>)
      .def("join", add<MtpConcat, Buffer, Buffer, Buffer, RmsNorm, RmsNorm>)
      .def("convolve", add<Convolve, Buffer, Buffer, Slots, Vector, int, bool>)
      .def("delta_rule", add<DeltaRule, Buffer, Buffer, Buffer, Slots, int, int, int, Vector, Vector, RmsNorm, bool>)
      .def("index", add<SparseIndexer, Buffer, Buffer, AttentionSpec, Rope, bool, RmsNorm, RmsNorm>)
      .def("set_patience", &Runner::set_patience)
      .def("run", run);
}

}  // namespace hotset
