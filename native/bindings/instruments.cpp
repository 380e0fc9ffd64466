// What `hotset bench` and the profiler measure with: spans of time, and the bandwidth of RAM.
#include <cxxabi.h>

#include <cstdlib>
#include <map>

#include "bindings/bindings.hpp"
#include "system/bandwidth.hpp"
#include "system/trace.hpp"

namespace hotset {
namespace {

using Spans = nb::typed<nb::list, nb::typed<nb::tuple, nb::str, int, double, double>>;

// Demangles a span's name, if it is that of a type.
nb::str readable(const char* name) {
  const std::unique_ptr<char, decltype(&std::free)> type(
      name[0] == 'N' ? abi::__cxa_demangle(name, nullptr, nullptr, nullptr) : nullptr, std::free);
  return nb::str(type ? type.get() : name);
}

Spans stop_trace() {
  std::map<const char*, nb::object> names;
  Spans spans;
  for (const auto& [name, index, begin, end] : trace::stop()) {
    if (!names.contains(name)) names[name] = readable(name);
    spans.append(
        nb::make_tuple(names[name], index, seconds(begin.time_since_epoch()), seconds(end.time_since_epoch())));
  }
  return spans;
}

}  // namespace

void bind_instruments(nb::module_& module) {
  module.def("start_trace", trace::start);
  module.def("stop_trace", stop_trace,
             "Return each span's name, its worker or layer, and when it began and ended by `perf_counter`.");
  module.attr("READ_PIECE") = kReadPiece;
  module.def(
      "touch_memory",
      [](Pool& pool, Array1d<uint8_t> memory) {
        nb::gil_scoped_release released;
        touch_memory(pool, as_span(memory));
      },
      "pool"_a, "memory"_a.noconvert(), "Write to every page, each from the thread that is to read it.");
  module.def(
      "read_memory",
      [](Pool& pool, Array1d<uint8_t> memory, int cursors) {
        nb::gil_scoped_release released;
        return read_memory(pool, as_span(memory), cursors);
      },
      "pool"_a, "memory"_a.noconvert(), "cursors"_a,
      "Read each cache line once, a thread at 1, 4 or 8 places at a time. Sum each line's first word.");
}

}  // namespace hotset
