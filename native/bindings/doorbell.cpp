#include "experts/doorbell.hpp"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

namespace nb = nanobind;
using namespace nb::literals;

namespace hotset {
namespace {

void construct(Doorbell* self, Pool& pool, Experts& experts, const std::array<uintptr_t, 5>& mailbox, int top_k,
               std::vector<size_t> strides) {
  const auto [mail, voided, inputs, answer, ring] = mailbox;
  new (self)
      Doorbell(pool, experts,
               {reinterpret_cast<Mail*>(mail), reinterpret_cast<uint32_t*>(voided), reinterpret_cast<float*>(inputs),
                reinterpret_cast<float*>(answer), reinterpret_cast<uint8_t*>(ring)},
               top_k, std::move(strides));
}

std::tuple<bool, double, double, double> serve(Doorbell& doorbell, uint32_t round, int rows, int first, int stop,
                                               int64_t patience_ns) {
  const auto report = doorbell.serve(round, rows, first, stop, std::chrono::nanoseconds(patience_ns));
  const auto seconds = [](std::chrono::duration<double> time) { return time.count(); };
  return {report.served, seconds(report.waiting), seconds(report.computing), seconds(report.staging)};
}

auto tally(const Doorbell& doorbell, int rows, int first, int stop,
           nb::ndarray<float, nb::c_contig, nb::device::cpu> scores, float worth) {
  const auto [experts, bytes] = doorbell.tally(rows, first, stop, {scores.data(), scores.size()}, worth);
  return std::pair(experts, bytes);
}

}  // namespace

void bind_doorbell(nb::module_& module) {
  nb::class_<Doorbell>(module, "Doorbell")
      .def("__init__", construct, "pool"_a, "experts"_a, "mailbox"_a, "top_k"_a, "strides"_a, nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>())
      .def_prop_ro_static("MAIL_BYTES", [](nb::handle) { return sizeof(Mail); })
      .def("serve", serve, "number"_a, "rows"_a, "first"_a, "stop"_a, "patience_ns"_a,
           nb::call_guard<nb::gil_scoped_release>())
      .def("tally", tally, "rows"_a, "first"_a, "stop"_a, "scores"_a.noconvert(), "worth"_a)
      .def("take_link_ns", [](Doorbell& doorbell, int records) { return doorbell.take_link_time(records).count(); });
}

}  // namespace hotset
