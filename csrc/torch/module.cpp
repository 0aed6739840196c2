// sdpa_ext._C: the switch, build facts and the probes. Tensors go through the dispatcher.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/version.h>

#include "torch/chooser.h"
#include "torch/gpu.h"
#include "torch/probes.h"
#include "torch/public_ops.h"

namespace py = pybind11;

namespace sdpa_ext {
namespace {

py::dict launch_counts() {
  py::dict counts;
  for (const Kernel kernel : {Kernel::Flash, Kernel::Efficient, Kernel::Decode, Kernel::Portable}) {
    const std::string name = name_of(kernel);
    counts[py::str(name + "_forward")] = probes.launches(kernel, Direction::Forward).load();
    if (kernel == Kernel::Decode) continue;
    counts[py::str(name + "_backward")] = probes.launches(kernel, Direction::Backward).load();
  }
  return counts;
}

py::dict build_info() {
  py::dict info;
  info["torch_version"] = TORCH_VERSION;
  info["cuda_architectures"] = py::str(gpu::built_architectures()).attr("split")();
  info["flash"] = gpu::this_build().flash;
  return info;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  static const std::optional<std::string> chooser_failure = install_chooser();
  module.def("chooser_failure", [] { return chooser_failure; });
  module.def(
      "set_switch",
      [](bool on, const std::string& backend, bool strict) {
        set_switch({on, strict, backend == "auto",
                    backend == "efficient" ? Family::Efficient : Family::Flash});
      },
      py::arg("on"), py::arg("backend"), py::arg("strict"));

  module.def("privateuse1_has_chooser", &privateuse1_has_chooser);
  module.def("register_privateuse1", [] {
    register_privateuse1_kernels();
    install_privateuse1_chooser();
  });

  module.def("build_info", &build_info);
  module.def("launch_counts", &launch_counts);
  module.def("force_portable", [](bool on) { probes.force_portable = on; });
  module.def("force_extra_passes", [](bool on) { probes.force_extra_passes = on; });
  module.def("poison_allocations", [](bool on) { probes.poison_allocations = on; });
  module.def(
      "limit_hardware",
      [](int multiprocessors, int shared_memory) {
        probes.multiprocessor_limit = multiprocessors;
        probes.shared_memory_limit = shared_memory;
      },
      py::arg("multiprocessors") = 0, py::arg("shared_memory") = 0);
}

}  // namespace sdpa_ext
