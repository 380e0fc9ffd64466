#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdlib>
#include <map>

#include "system/bandwidth.hpp"
#include "system/trace.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace hotset {
namespace {

using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

nb::str readable(const char* name) {
  const std::unique_ptr<char, decltype(&std::free)> type(
      name[0] == 'N' ? abi::__cxa_demangle(name, nullptr, nullptr, nullptr) : nullptr, std::free);
  return nb::str(type ? type.get() : name);
}

nb::list stop_trace() {
  const auto seconds = [](auto time) { return std::chrono::duration<double>(time.time_since_epoch()).count(); };
  std::map<const char*, nb::object> names;
  nb::list spans;
  for (const auto& [name, index, begin, end] : trace::stop()) {
    if (!names.contains(name)) names[name] = readable(name);
    spans.append(nb::make_tuple(names[name], index, seconds(begin), seconds(end)));
  }
  return spans;
}

}  // namespace

void bind_instruments(nb::module_& module) {
  module.def("start_trace", trace::start);
  module.def("stop_trace", stop_trace);
  module.attr("READ_PIECE") = kReadPiece;
  module.def(
      "touch_memory",
      [](Pool& pool, Bytes memory) {
        nb::gil_scoped_release released;
        touch_memory(pool, {memory.data(), memory.size()});
      },
      "pool"_a, "memory"_a.noconvert());
  module.def(
      "read_memory",
      [](Pool& pool, Bytes memory, int streams) {
        nb::gil_scoped_release released;
        return read_memory(pool, {memory.data(), memory.size()}, streams);
      },
      "pool"_a, "memory"_a.noconvert(), "streams"_a);
}

}  // namespace hotset
