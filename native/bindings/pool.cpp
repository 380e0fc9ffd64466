#include "system/pool.hpp"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

namespace nb = nanobind;
using namespace nb::literals;

namespace hotset {

void bind_pool(nb::module_& module) {
  nb::class_<Pool>(module, "Pool")
      .def(nb::init<Pool::Cpu, const std::vector<Pool::Cpu>&, std::vector<int>>(), "host_cpu"_a.none(), "worker_cpus"_a,
           "spare_cpus"_a = std::vector<int>())
      .def_prop_ro("threads", &Pool::threads)
      .def("pin_host", &Pool::pin_host)
      .def("rest", &Pool::rest)
      .def("close", &Pool::close, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace hotset
