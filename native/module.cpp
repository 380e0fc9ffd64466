// The extension module hotset._native. Each part is bound in its own file under bindings/.
#include <nanobind/nanobind.h>

namespace hotset {
void bind_pool(nanobind::module_& module);
void bind_experts(nanobind::module_& module);
void bind_disk(nanobind::module_& module);
void bind_runner(nanobind::module_& module);
void bind_doorbell(nanobind::module_& module);
void bind_hot_set(nanobind::module_& module);
void bind_instruments(nanobind::module_& module);
}  // namespace hotset

NB_MODULE(_native, module) {
  module.doc() = "The parts of hotset that must be native.";
  nanobind::set_leak_warnings(false);  // an engine's thread may still hold its objects when the interpreter ends
  hotset::bind_pool(module);
  hotset::bind_experts(module);
  hotset::bind_disk(module);
  hotset::bind_runner(module);
  hotset::bind_doorbell(module);
  hotset::bind_hot_set(module);
  hotset::bind_instruments(module);
}
