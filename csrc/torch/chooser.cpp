#include "torch/chooser.h"

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>

#include "torch/gpu.h"
#include "torch/probes.h"

namespace sdpa_ext {
namespace {

using Chooser = at::native::fused_sdp_choice_fn;

std::atomic<Switch> the_switch{Switch{}};
Chooser previous_cpu_chooser = nullptr;
Chooser previous_cuda_chooser = nullptr;

// The stub has no getter and no setter for the CPU, but its only member is this table.
at::native::DispatchStubImpl& slots() {
  static_assert(sizeof(at::native::_fused_sdp_choice_stub) == sizeof(at::native::DispatchStubImpl));
  return reinterpret_cast<at::native::DispatchStubImpl&>(at::native::_fused_sdp_choice_stub);
}

bool only_overrideable_is_enabled(const at::Context& context) {
  return !context.userEnabledMathSDP() && !context.userEnabledFlashSDP() &&
         !context.userEnabledMemEfficientSDP() && !context.userEnabledCuDNNSDP();
}

// Why no kernel of ours can take a call, or null.
const char* obstacle(const Call& call) {
  for (const Tensor* tensor : {&call.query, &call.key, &call.value}) {
    if (tensor->is_nested()) return "nested tensors; use sdpa_ext.varlen_attention";
    if (tensor->layout() != at::kStrided) return "tensors that are not strided";
  }
  if (!is_served(call.query.scalar_type())) {
    return "a query whose dtype is not float16, bfloat16, float32 or float64";
  }
  return nullptr;
}

// Lengths make no difference to the answer, so they are not read and a compiled graph gains no
// guard on them.
StockKernel best_stock_kernel_beaten(const Call& call) {
  const Hardware hardware = gpu::hardware_of(call.query.device());
  Problem problem;
  problem.dtype = dtype_of(call.query.scalar_type());
  problem.batch = problem.heads = problem.kv_heads = problem.query_length = problem.key_length = 1;
  const auto head_dim = [&](const Tensor& rows) {
    const bool too_wide =
        rows.is_cuda() && TORCH_GUARD_OR_FALSE(rows.sym_size(-1).sym_gt(kMaxEfficientHeadDim));
    return too_wide ? kMaxLength : kMaxEfficientHeadDim;
  };
  problem.head_dim = head_dim(call.query);
  problem.value_dim = head_dim(call.value);

  gpu::warn_if_not_built_for(hardware);
  const Request request{Family::Efficient, Direction::Backward};
  const Kernel kernel = select_kernel(problem, request, hardware, gpu::this_build()).kernel;
  return best_stock_kernel_beaten(kernel, problem.dtype, call.mask.defined(), hardware,
                                  gpu::this_build());
}

StockKernel kind_of(int64_t choice) {
  switch (static_cast<at::SDPBackend>(choice)) {
    case at::SDPBackend::math:
      return StockKernel::Math;
    case at::SDPBackend::efficient_attention:
      return StockKernel::Efficient;
    default:
      return StockKernel::Flash;
  }
}

// `kPrevious` is null for a device where PyTorch has nothing but its math backend, and we serve
// whatever the switch says.
template <Chooser* kPrevious>
int64_t choose(const Tensor& query, const Tensor& key, const Tensor& value,
               const OptionalTensor& mask, double dropout_p, bool is_causal,
               std::optional<double> scale, bool enable_gqa) {
  const auto stock_choice = [&] {
    if constexpr (kPrevious == nullptr) {
      return static_cast<int64_t>(at::SDPBackend::math);
    } else {
      return (*kPrevious)(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa);
    }
  };
  const at::Context& context = at::globalContext();
  const Switch state = current_switch();
  const bool alone = only_overrideable_is_enabled(context);
  if (!context.userEnabledOverrideableSDP() || !(state.on || alone || kPrevious == nullptr)) {
    return stock_choice();
  }

  const Call call{query, key, value, or_undefined(mask)};
  if (const char* reason = obstacle(call)) {
    TORCH_CHECK(!state.strict && !alone, "sdpa_ext cannot serve ", reason);
    return stock_choice();
  }
  if (state.automatic && !state.strict && !alone && kPrevious != nullptr) {
    const StockKernel beaten = best_stock_kernel_beaten(call);
    if (beaten != StockKernel::Flash) {
      try {
        const int64_t choice = stock_choice();
        if (kind_of(choice) > beaten) return choice;
      } catch (const c10::Error&) {
        // None of PyTorch's enabled backends serves the call, which leaves it to us.
      }
    }
  }
  // The overrideable op is not told of enable_gqa.
  check_head_counts(call, enable_gqa);
  return static_cast<int64_t>(at::SDPBackend::overrideable);
}

}  // namespace

Switch current_switch() { return the_switch.load(std::memory_order_relaxed); }
void set_switch(Switch state) { the_switch = state; }

std::optional<std::string> install_chooser() {
  const Chooser in_cuda_slot = reinterpret_cast<Chooser>(slots().cuda_dispatch_ptr);
  if (!gpu::is_stock_chooser(slots().cuda_dispatch_ptr)) {
    return "PyTorch's CUDA backend chooser is not where this build expects it: another library has "
           "replaced it, or this release of PyTorch has moved it";
  }
  if (in_cuda_slot != nullptr) {
    previous_cuda_chooser = in_cuda_slot;
    at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&choose<&previous_cuda_chooser>);
  }
  // The CPU's slot is null until its first use.
  const Chooser in_cpu_slot = reinterpret_cast<Chooser>(slots().cpu_dispatch_ptr.load());
  previous_cpu_chooser = in_cpu_slot != nullptr ? in_cpu_slot : &at::native::_fused_sdp_choice_cpp;
  slots().cpu_dispatch_ptr = reinterpret_cast<void*>(&choose<&previous_cpu_chooser>);
  return std::nullopt;
}

bool privateuse1_has_chooser() {
  const Chooser chooser = reinterpret_cast<Chooser>(slots().privateuse1_dispatch_ptr);
  return chooser != nullptr && chooser != &choose<nullptr>;
}

void install_privateuse1_chooser() {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose<nullptr>);
}

}  // namespace sdpa_ext
