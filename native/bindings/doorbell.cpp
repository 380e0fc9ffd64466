#include "experts/doorbell.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.hpp"

namespace hotset {
namespace {

void construct(Doorbell* self, Experts& experts, uintptr_t mail, uintptr_t voided, uintptr_t inputs, uintptr_t answer,
               uintptr_t staging_buffer, int top_k, bool apart, std::vector<size_t> strides, std::vector<int> layers) {
  const Doorbell::Mailbox mailbox{
      .mail = pointer<Mail>(mail),
      .voided = pointer<uint32_t>(voided),
      .inputs = pointer<float>(inputs),
      .answer = pointer<float>(answer),
      .staging_buffer = pointer<uint8_t>(staging_buffer),
  };
  new (self) Doorbell(experts, mailbox, top_k, apart, std::move(strides), std::move(layers));
}

std::tuple<bool, double, double, double> serve(Doorbell& doorbell, uint32_t step, int rows, int first, int stop,
                                               int64_t patience_ns) {
  const auto report = doorbell.serve(step, rows, first, stop, std::chrono::nanoseconds(patience_ns));
  return {report.served, seconds(report.waiting), seconds(report.computing), seconds(report.staging)};
}

auto tally(const Doorbell& doorbell, int rows, int first, int stop, Array<float> scores, float gain) {
  const auto [experts, bytes, guesses, used, wasted_bytes] = doorbell.tally(rows, first, stop, as_span(scores), gain);
  return std::tuple(experts, bytes, std::array{guesses, used, wasted_bytes});
}

int64_t take_pcie_ns(Doorbell& doorbell, int records) { return doorbell.take_pcie_time(records).count(); }

}  // namespace

void bind_doorbell(nb::module_& module) {
  nb::class_<Doorbell>(module, "Doorbell", "The host's side of the doorbell, over memory that the GPU has mapped.")
      .def("__init__", construct, "experts"_a, nb::kw_only(), "mail"_a, "voided"_a, "inputs"_a, "answer"_a,
           "staging_buffer"_a, "top_k"_a, "apart"_a, "strides"_a, "layers"_a, nb::keep_alive<1, 2>())
      .def("serve", serve, "step"_a, "rows"_a, "first"_a, "stop"_a, "patience_ns"_a, WithoutGil(),
           "Answer mail `first` to `stop`. Return whether the step stands, and seconds waiting, computing and staging.")
      .def("tally", tally, "rows"_a, "first"_a, "stop"_a, "scores"_a.noconvert(), "gain"_a,
           "Count hits, pulls and the pool's share; their bytes; and guesses, those used, and bytes wasted.\n"
           "Each use adds `gain` to a score.")
      .def("take_pcie_ns", take_pcie_ns, "records"_a, "Return and reset the time that pulls kept the PCIe link busy.")
      .attr("MAIL_BYTES") = sizeof(Mail);
}

}  // namespace hotset
