#include "system/pool.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.hpp"

namespace hotset {

void bind_pool(nb::module_& module) {
  nb::class_<Pool>(module, "Pool", "The CPU thread pool: a host thread and its workers. A CPU of None is not pinned.")
      .def(nb::init<Pool::Cpu, const std::vector<Pool::Cpu>&, std::vector<int>>(), "host_cpu"_a.none(), "worker_cpus"_a,
           "spare_cpus"_a = std::vector<int>())
      .def_prop_ro("threads", &Pool::threads, "The number of workers, and one for the host.")
      .def("pin_host", &Pool::pin_host, "Pin the calling thread, which is to be the one that runs jobs.")
      .def("rest", &Pool::rest, "Park the workers until the next job.")
      .def("close", &Pool::close, WithoutGil());
}

}  // namespace hotset
