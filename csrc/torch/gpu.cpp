#include "torch/gpu.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "launch/kernels.h"
#include "torch/probes.h"
#include "torch/results.h"

#ifdef SDPA_EXT_WITH_CUDA
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>

#include <mutex>

#include "launch/rows.h"
#include "launch/user_mod.h"
#endif

namespace sdpa_ext::gpu {
namespace {

constexpr int kAlignment = 16;  // Bytes.

int padded(int dim, DType dtype) { return round_up(greater(dim, 1), kAlignment / size_of(dtype)); }

// Inputs are reached through const_data_ptr, which does not trigger a lazy copy.
void* address_of(const Tensor& tensor) {
  return tensor.defined() ? const_cast<void*>(tensor.const_data_ptr()) : nullptr;
}

ScoreTensor describe_scores(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  const auto stride = [&](int dim) { return tensor.size(dim) == 1 ? 0 : tensor.stride(dim); };
  return {address_of(tensor), dtype_of(tensor.scalar_type()), stride(0), stride(1), stride(2),
          stride(3)};
}

bool is_view_of_first_columns(const Tensor& part, const Tensor& whole) {
  for (int dim = 0; dim < 4; ++dim) {
    if (part.size(dim) > 1 && part.stride(dim) != whole.stride(dim)) return false;
  }
  return part.size(3) <= whole.size(3) && address_of(part) == address_of(whole);
}

// Why the kernels cannot use a tensor in place, or null when they can.
const char* misfit(const Tensor& rows, int dim) {
  const c10::IntArrayRef sizes = rows.sizes();
  const c10::IntArrayRef strides = rows.strides();
  if (sizes[3] != dim) return "its head dim is padded to a multiple of 16 bytes";
  if (strides[3] != 1) return "its last dim is not dense";
  if (sizes[2] > 1 && strides[2] == 0) return "its rows are expanded";
  uint64_t bits = reinterpret_cast<uintptr_t>(rows.const_data_ptr());
  for (int index = 0; index < 3; ++index) {
    if (sizes[index] > 1) bits |= strides[index] * rows.itemsize();
  }
  return bits % kAlignment == 0 ? nullptr : "its rows are not aligned to 16 bytes";
}

#ifdef SDPA_EXT_WITH_CUDA

// One kernel call. It owns the workspace and the aligned stand-ins for tensors that do not fit.
class Launch final : public cuda::Context {
 public:
  Launch(const Operands& operands, Problem& problem, const Hardware& hardware)
      : Context(c10::cuda::getCurrentCUDAStream(operands.query.get_device()), hardware),
        device_(operands.query.device()),
        ragged_(problem.is_ragged()) {
    batch_invariant = operands.batch_invariant;
    problem.query = read(operands.query, problem.head_dim);
    problem.key = read(operands.key, problem.head_dim);
    problem.value = read(operands.value, problem.value_dim);
    if (operands.bound_mod != nullptr) mod = &user_mod_.emplace(*operands.bound_mod, problem);
  }

  void* allocate_bytes(size_t bytes) override {
    const Tensor& memory = owned_.emplace_back(
        uninitialized({static_cast<int64_t>(bytes)}, at::TensorOptions(device_).dtype(at::kByte)));
    if (probes.poison_allocations) ends_with_own_kernel = false;
    return poisoned(memory).mutable_data_ptr();
  }

  RowTensor read(const Tensor& rows, int dim) {
    if (misfit(rows, dim) == nullptr) return describe_rows(rows);
    Tensor source = rows;
    for (const int expanded : {0, 1}) {
      if (rows.stride(expanded) == 0) source = source.narrow(expanded, 0, 1);
    }
    const Tensor copy = stand_in(source, dim);
    if (dim != rows.size(3)) copy.zero_();
    copy.narrow(3, 0, rows.size(3)).copy_(source);
    return describe_rows(copy.expand({rows.size(0), rows.size(1), -1, -1}));
  }

  RowTensor write(const Tensor& rows, int dim) {
    if (misfit(rows, dim) == nullptr) return describe_rows(rows);
    const Tensor copy = poisoned(stand_in(rows, dim));
    deferred_.emplace_back(rows, copy.narrow(3, 0, rows.size(3)));
    return describe_rows(copy);
  }

  ScoreTensor write_scores(const Tensor& scores) {
    if (!scores.defined() || scores.is_contiguous()) return describe_scores(scores);
    const Tensor copy = poisoned(at::empty(scores.sizes(), scores.options()));
    deferred_.emplace_back(scores, copy);
    return describe_scores(copy);
  }

  // Zeros, which are float32 if the kernel is to sum into them.
  ScoreTensor add_to_scores(const Tensor& scores, bool sums) {
    if (!scores.defined()) return {};
    if (!sums) return describe_scores(scores.zero_());
    const Tensor total = at::zeros(scores.sizes(), scores.options().dtype(at::kFloat));
    deferred_.emplace_back(scores, total);
    return describe_scores(total);
  }

  Dual<Problem> read_tangents(const Problem& problem, const Tangents& tangents) {
    Problem moving = problem;
    moving.query = read(tangents.query, problem.head_dim);
    moving.key = read(tangents.key, problem.head_dim);
    moving.value = read(tangents.value, problem.value_dim);
    moving.mask = describe_scores(tangents.mask);
    moving.sinks = static_cast<const float*>(address_of(tangents.sinks));
    return {problem, moving};
  }

  void finish() const {
    for (const auto& [result, copy] : deferred_) result.copy_(copy);
  }

 private:
  Tensor stand_in(const Tensor& rows, int dim) {
    return owned_.emplace_back(
        at::empty({rows.size(0), rows.size(1), rows.size(2), dim}, rows.options()));
  }

  // A dim of size 1 may have any stride in a tensor, so it is given one that is aligned.
  RowTensor describe_rows(const Tensor& rows) const {
    const c10::IntArrayRef sizes = rows.sizes();
    const auto stride = [&](int dim) { return sizes[dim] == 1 ? sizes[3] : rows.stride(dim); };
    return {address_of(rows), ragged_ && sizes[0] == 1 ? 0 : stride(0), stride(1), stride(2)};
  }

  const at::Device device_;
  const bool ragged_;
  std::optional<cuda::UserMod> user_mod_;
  c10::SmallVector<Tensor, 4> owned_;
  std::vector<std::pair<Tensor, Tensor>> deferred_;
};

Hardware read_hardware(int device) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&value, name, device));
    return value;
  };
  Hardware hardware{attribute(cudaDevAttrComputeCapabilityMajor) * 10 +
                        attribute(cudaDevAttrComputeCapabilityMinor),
                    attribute(cudaDevAttrMultiProcessorCount),
                    attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                    attribute(cudaDevAttrL2CacheSize)};
  hardware.image = this_build().image_for(hardware);
  return hardware;
}

// Advances the device's default generator by one draw.
GeneratorPlace take_generator_place(at::Device device) {
  at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator(device.index());
  const std::lock_guard lock(generator.mutex());
  const at::PhiloxCudaState state =
      generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(GeneratorPlace::kWordsTaken);
  if (!state.captured_) return {.seed = state.seed_.val, .offset = state.offset_.val};
  return {.replay_seed = state.seed_.ptr,
          .offset = state.offset_intragraph_,
          .replay_offset = state.offset_.ptr};
}

// Our tensor maps overlap and wrap round the address space, which no driver promises to accept.
// Returns the flash kernel if it ran, or else the one that must run in its place.
template <class Run>
Kernel flash_or_else(Run run_flash) {
  try {
    run_flash();
    return Kernel::Flash;
  } catch (const cuda::FlashRefused& refusal) {
    static std::atomic_flag warned;
    if (!warned.test_and_set()) {
      TORCH_WARN("sdpa_ext: ", refusal.what(), ", so such calls run slower kernels");
    }
    return Kernel::Efficient;
  }
}

#endif

}  // namespace

const char* built_architectures() { return SDPA_EXT_CUDA_ARCHITECTURES; }

const Build& this_build() {
  static const Build build = Build::of(built_architectures());
  return build;
}

void warn_if_not_built_for(const Hardware& hardware) {
  if (hardware.architecture < 80 || this_build().runs_on(hardware)) return;
  TORCH_WARN_ONCE(
      "sdpa_ext was built without CUDA kernels for this GPU, so only its slow portable kernel can "
      "run there. To rebuild it, run this in its source folder on a machine with the GPU, or with "
      "TORCH_CUDA_ARCH_LIST set: pip install --force-reinstall --no-deps --no-cache-dir .");
}

Problem describe(const Operands& operands) {
  Problem problem = operands.problem;
  problem.head_dim = padded(problem.head_dim, problem.dtype);
  problem.value_dim = padded(problem.value_dim, problem.dtype);
  problem.value_in_key = is_view_of_first_columns(operands.value, operands.key);
  problem.mask = describe_scores(operands.mask);
  problem.pages.table = static_cast<const int32_t*>(address_of(operands.block_table));
  problem.dropout.random_state = static_cast<int64_t*>(address_of(operands.random_state));
  problem.ragged.query_offsets = static_cast<const int32_t*>(address_of(operands.query_offsets));
  problem.ragged.key_offsets = static_cast<const int32_t*>(address_of(operands.key_offsets));
  for_each_option(
      [](auto option, auto& field, const auto& operand) {
        using Field = std::remove_reference_t<decltype(field)>;
        if constexpr (option.kIsTensor) field = static_cast<Field>(address_of(operand));
      },
      problem, operands);
  return problem;
}

void note_copies(const Operands& operands, const Problem& problem, CopyLog* log) {
  const auto note = [&](const char* name, const Tensor& rows, int dim) {
    if (const char* cause = misfit(rows, dim)) note_copy(log, name, cause);
  };
  note("query", operands.query, problem.head_dim);
  note("key", operands.key, problem.head_dim);
  note("value", operands.value, problem.value_dim);
}

#ifdef SDPA_EXT_WITH_CUDA

std::vector<jit::Source> kernel_sources() {
  std::vector<jit::Source> sources;
  for (const cuda::KernelHandle* kernel : cuda::all_kernels())
    sources.push_back(kernel->source_for(90));
#ifdef SDPA_EXT_WITH_FLASH
  for (const cuda::KernelHandle* kernel : cuda::tangent_kernels())
    sources.push_back(kernel->source_for(90));
#endif
  return sources;
}

bool is_stock_chooser(const void* function) {
  return function == reinterpret_cast<const void*>(&at::native::_fused_sdp_choice_cuda);
}

bool is_capturing(at::Device device) {
  return device.is_cuda() &&
         c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

Hardware hardware_of(at::Device device) {
  if (!device.is_cuda()) return {};
  static std::once_flag known[C10_COMPILE_TIME_MAX_GPUS];
  static Hardware devices[C10_COMPILE_TIME_MAX_GPUS];
  const int index = device.has_index() ? device.index() : c10::cuda::current_device();
  std::call_once(known[index], [&] { devices[index] = read_hardware(index); });

  Hardware hardware = devices[index];
  const auto limit = [](int& figure, int most) {
    figure = most > 0 ? lesser(figure, most) : figure;
  };
  limit(hardware.multiprocessors, probes.multiprocessor_limit);
  limit(hardware.shared_memory, probes.shared_memory_limit);
  return hardware;
}

Kernel forward(const Selection& selection, const Operands& operands, Problem problem,
               const Hardware& hardware, const OutputTensors& tensors, bool draws) {
  Launch launch(operands, problem, hardware);
  const Outputs outputs{launch.write(tensors.out, problem.value_dim),
                        static_cast<float*>(address_of(tensors.lse)),
                        static_cast<RowStatistics*>(address_of(tensors.statistics))};
  if (draws) problem.dropout.generator = take_generator_place(operands.query.device());
  Kernel kernel = selection.kernel;
  launch.selected_row = selection.row;
#ifdef SDPA_EXT_WITH_FLASH
  if (kernel == Kernel::Flash) {
    kernel = flash_or_else([&] { cuda::flash_forward(problem, outputs, launch); });
    launch.selected_row = -1;
  }
#endif
  if (kernel == Kernel::Efficient && !efficient_can_stand_in(problem, operands.batch_invariant)) {
    return Kernel::Portable;
  }
  if (kernel != Kernel::Flash) cuda::clear_uncovered_rows(problem, outputs, launch);
  if (kernel == Kernel::Efficient) cuda::efficient_forward(problem, outputs, launch);
  if (kernel == Kernel::Decode) cuda::decode_forward(problem, outputs, launch);
  launch.finish();
  return kernel;
}

Kernel backward(const Selection& selection, const Operands& operands, Problem problem,
                const Hardware& hardware, const OutputTensors& output_tensors,
                const GradientTensors& tensors, Family family) {
  Launch launch(operands, problem, hardware);
  launch.spares_memory = family == Family::Efficient;
  const bool ordered = family != Family::Flash;
  const Outputs outputs{launch.read(output_tensors.out, problem.value_dim), nullptr,
                        static_cast<RowStatistics*>(address_of(output_tensors.statistics))};
  const Gradients gradients{launch.read(tensors.out, problem.value_dim),
                            static_cast<const float*>(address_of(tensors.lse)),
                            launch.write(tensors.query, problem.head_dim),
                            launch.write(tensors.key, problem.head_dim),
                            launch.write(tensors.value, problem.value_dim),
                            launch.write_scores(tensors.mask)};
  cuda::clear_uncovered_rows(problem, gradients, launch);
  Kernel kernel = selection.kernel;
  launch.selected_row = selection.row;
#ifdef SDPA_EXT_WITH_FLASH
  if (kernel == Kernel::Flash) {
    kernel =
        flash_or_else([&] { cuda::flash_backward(problem, outputs, gradients, ordered, launch); });
    launch.selected_row = -1;
  }
#endif
  if (kernel == Kernel::Efficient) {
    cuda::efficient_backward(problem, outputs, gradients, ordered, launch);
  }
  launch.finish();
  return kernel;
}

#else

std::vector<jit::Source> kernel_sources() { return {}; }

bool is_stock_chooser(const void*) { return true; }

bool is_capturing(at::Device device) { return device.is_cuda(); }

// Without the CUDA runtime a GPU cannot be asked, and is taken for one that a rebuild would serve.
Hardware hardware_of(at::Device device) { return {device.is_cuda() ? 80 : 0}; }

Kernel forward(const Selection&, const Operands&, Problem, const Hardware&, const OutputTensors&,
               bool) {
  TORCH_INTERNAL_ASSERT(false, "a CUDA kernel was selected in a build that has none");
}

Kernel backward(const Selection&, const Operands&, Problem, const Hardware&, const OutputTensors&,
                const GradientTensors&, Family) {
  TORCH_INTERNAL_ASSERT(false, "a CUDA kernel was selected in a build that has none");
}

#endif

#ifdef SDPA_EXT_WITH_FLASH

void jvp(const Operands& operands, const OutputTensors& tensors, const Tangents& tangents) {
  Problem problem = describe(operands);
  Launch launch(operands, problem, hardware_of(operands.query.device()));
  const Dual<Outputs> outputs{
      {launch.write(tensors.out, problem.value_dim), static_cast<float*>(address_of(tensors.lse)),
       static_cast<RowStatistics*>(address_of(tensors.statistics))},
      {launch.write(tangents.out, problem.value_dim),
       static_cast<float*>(address_of(tangents.lse))}};
  cuda::clear_uncovered_rows(problem, outputs.primal, launch);
  cuda::clear_uncovered_rows(problem, Outputs{outputs.tangent.out}, launch);
  if (problem.is_ragged()) tangents.lse.zero_();
  cuda::flash_jvp(launch.read_tangents(problem, tangents), outputs, launch);
  launch.finish();
}

void hvp(const Operands& operands, Family family, const OutputTensors& output_tensors,
         const GradientTensors& tensors, const Tangents& tangents) {
  Problem problem = describe(operands);
  Launch launch(operands, problem, hardware_of(operands.query.device()));
  const Dual<Outputs> outputs{{launch.read(output_tensors.out, problem.value_dim), nullptr,
                               static_cast<RowStatistics*>(address_of(output_tensors.statistics))},
                              {launch.read(tangents.out, problem.value_dim),
                               static_cast<float*>(address_of(tangents.lse))}};
  const bool sums = tensors.mask.numel() < problem.row_count() * problem.key_length;
  const Gradients gradients{launch.read(tensors.out, problem.value_dim),
                            static_cast<const float*>(address_of(tensors.lse)),
                            launch.write(tensors.query, problem.head_dim),
                            launch.write(tensors.key, problem.head_dim),
                            launch.write(tensors.value, problem.value_dim),
                            launch.add_to_scores(tensors.mask, sums)};
  const bool ordered = family != Family::Flash || at::globalContext().deterministicAlgorithms();
  cuda::clear_uncovered_rows(problem, gradients, launch);
  cuda::flash_hvp(launch.read_tangents(problem, tangents), outputs, gradients, ordered, launch);
  launch.finish();
}

#else

void jvp(const Operands&, const OutputTensors&, const Tangents&) {
  TORCH_INTERNAL_ASSERT(false, "a flash kernel was selected in a build that has none");
}

void hvp(const Operands&, Family, const OutputTensors&, const GradientTensors&, const Tangents&) {
  TORCH_INTERNAL_ASSERT(false, "a flash kernel was selected in a build that has none");
}

#endif

}  // namespace sdpa_ext::gpu
