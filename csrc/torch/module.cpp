// sdpa_ext._C: the switch, its routes, recordings, build facts and the probes. Attention itself
// goes through the dispatcher.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/version.h>

#include "jit/mod_program.h"
#include "launch/probes.h"
#include "torch/chooser.h"
#include "torch/flex_call.h"
#include "torch/gpu.h"
#include "torch/jit_binding.h"
#include "torch/probes.h"
#include "torch/public_ops.h"
#include "torch/record.h"
#include "torch/routes/routes.h"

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
  for (const Kernel kernel : {Kernel::Flash, Kernel::Portable}) {
    const std::string name = name_of(kernel);
    counts[py::str(name + "_jvp")] = probes.jvp_launches[static_cast<int>(kernel)].load();
    counts[py::str(name + "_hvp")] = probes.hvp_launches[static_cast<int>(kernel)].load();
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

void bind_switch(py::module_& module) {
  static const std::optional<std::string> chooser_failure = install_chooser();
  module.def("chooser_failure", [] { return chooser_failure; });
  module.def("set_switch", [](bool on, const std::string& backend, bool strict, bool overrides,
                              bool batch_invariant) {
    set_switch({on, strict, backend == "auto", overrides, batch_invariant, family_named(backend)});
  });
  module.def("why_kept", [](const Tensor& query, const Tensor& value, bool stock_is_fused) {
    return why_kept({query, query, value}, stock_is_fused ? StockKernel::Flash : StockKernel::Math);
  });

  py::class_<Route>(module, "Route", py::module_local()).def("remove", &Route::reset);
  module.def("route_sdpa", &route_sdpa);
  module.def("route_multi_head_attention", &route_multi_head_attention);
}

void bind_recording(py::module_& module) {
  py::class_<Recording>(module, "Recording")
      .def(py::init())
      .def("stop", &Recording::stop)
      .def("rows", [](const Recording& recording) {
        py::list rows;
        for (const auto& [kind, least, most, count] : recording.rows()) {
          rows.append(py::make_tuple(least, most, count, kind.options, kind.kernel, kind.reason,
                                     kind.copies));
        }
        return rows;
      });
  module.def("is_recording", &Recording::any_is_active);
  module.def("record", [](const std::vector<int64_t>& sizes, const std::string& options,
                          const std::string& kernel, const std::string& reason) {
    Recording::add_to_all({{options, kernel, reason, {}}, sizes, sizes, is_tracing() ? 0 : 1});
  });
}

// sdpa_ext::_flex_forward without its statistics, for less host time than torch.ops takes.
std::tuple<Tensor, Tensor, Tensor> flex_forward(
    const Tensor& query, const Tensor& key, const Tensor& value, std::string_view program,
    const std::vector<Tensor>& captured, const std::vector<c10::SymInt>& integers,
    const std::vector<double>& reals, const std::vector<Tensor>& block_lists,
    c10::SymInt query_block, c10::SymInt key_block, std::optional<double> scale,
    std::string_view family, bool return_max) {
  auto [out, lse, statistics, max_scores] =
      dispatch_flex_forward({query, key, value, program, captured, integers, reals, block_lists,
                             std::move(query_block), std::move(key_block), scale, family},
                            return_max);
  return {std::move(out), std::move(lse), std::move(max_scores)};
}

// Only the tests and the machine-code check use these.
void bind_probes(py::module_ module) {
  bind_compiler(module);
  module.def("launch_counts", &launch_counts);
  module.def("force_portable", [](bool on) { probes.force_portable = on; });
  module.def("force_extra_passes", [](bool on) { cuda::probes.force_extra_passes = on; });
  module.def("keep_family", [](bool on) { probes.keep_family = on; });
  module.def("force_usual_rows", [](bool on) { cuda::probes.force_usual_rows = on; });
  module.def(
      "force_rows",
      [](int forward, int backward) {
        cuda::probes.forward_row = forward;
        cuda::probes.backward_row = backward;
      },
      py::arg("forward") = -1, py::arg("backward") = -1);
  module.def("refuse_tensor_maps", [](bool on) { cuda::probes.refuse_tensor_maps = on; });
  module.def("compile_at_run_time", [](bool on) { cuda::probes.compile_at_run_time = on; });
  module.def("poison_allocations", [](bool on) { probes.poison_allocations = on; });
  module.def(
      "limit_hardware",
      [](int multiprocessors, int shared_memory) {
        probes.multiprocessor_limit = multiprocessors;
        probes.shared_memory_limit = shared_memory;
      },
      py::arg("multiprocessors") = 0, py::arg("shared_memory") = 0);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  bind_switch(module);
  bind_recording(module);
  module.def("privateuse1_has_chooser", &privateuse1_has_chooser);
  module.def("register_privateuse1", [] {
    register_privateuse1_kernels();
    install_privateuse1_chooser();
  });

  module.def("flex_forward", torch::wrap_pybind_function_no_gil(flex_forward));
  module.def("check_mod_program", [](const std::string& text) { jit::ModProgram::of(text); });
  module.def("per_head_options", [] {
    std::vector<std::string> names;
    for_each_option([&](auto option) {
      if (option.kKind == OptionKind::PerHead) names.push_back(option.name);
    });
    return names;
  });
  module.def("forbid_reads", [](const Tensor& tensor, const std::string& message) {
    tensor.storage().unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
        message);
  });
  module.def("build_info", &build_info);
  bind_probes(module.def_submodule("_testing"));
}

}  // namespace sdpa_ext
