#include "plan/select.h"

#include <algorithm>
#include <charconv>

#include "plan/decode_plan.h"

namespace sdpa_ext {
namespace {

constexpr int kAmpere = 80;
constexpr int kHopper = 90;
constexpr int kBlackwell = 100;

// Each of these gives the reason why a family cannot run, or null when it can.

const char* obstacle_to_cuda(const Problem& problem, const Hardware& hardware, const Build& build) {
  if (hardware.architecture == 0) return "the tensors are not on a CUDA GPU";
  if (hardware.architecture < kAmpere) return "the GPU is older than sm_80";
  if (!build.runs_on(hardware)) return "this build has no CUDA kernels for the GPU";
  if (problem.dtype == DType::Float64) return "the CUDA kernels do not serve float64";
  if (greater(problem.head_dim, problem.value_dim) > kMaxEfficientHeadDim) {
    return "a head dim is over 512";
  }
  return nullptr;
}

const char* obstacle_to_flash(const Problem& problem, const Request& request,
                              const Hardware& hardware, const Build& build) {
  if (request.family == Family::Efficient) return "the efficient family was asked for";
  if (hardware.architecture != kHopper) return "the flash kernels need sm_90";
  if (!build.flash) return "this build has no flash kernels";
  if (size_of(problem.dtype) != 2) return "the flash kernels need float16 or bfloat16";
  if (greater(problem.head_dim, problem.value_dim) > kMaxFlashHeadDim) {
    return "a head dim is over 256";
  }
  return nullptr;
}

// The decoding kernel would spend these on starting blocks. The flash kernel has rows for them, and
// loads one head while it computes another.
bool is_many_tiny_heads(const Problem& problem, const Hardware& hardware) {
  const bool plain = !problem.has_mask() && !problem.changes_scores();
  return plain && problem.group_size() == 1 && problem.key_length <= 64 &&
         greater(problem.head_dim, problem.value_dim) <= 128 &&
         int64_t{problem.batch} * problem.heads > 4 * hardware.multiprocessors;
}

}  // namespace

const char* name_of(Family family) {
  constexpr const char* kNames[] = {"flash", "efficient", "ordered_flash"};
  return kNames[static_cast<int>(family)];
}

const char* name_of(Kernel kernel) {
  constexpr const char* kNames[kKernelCount] = {"flash", "efficient", "decode", "portable"};
  return kNames[static_cast<int>(kernel)];
}

Build Build::of(std::string_view architectures) {
  Build build;
  while (!architectures.empty()) {
    const std::string_view entry = architectures.substr(0, architectures.find(' '));
    architectures.remove_prefix(lesser(entry.size() + 1, architectures.size()));
    int number = 0;
    std::from_chars(entry.data(), entry.data() + entry.size(), number);
    build.machine_code.push_back(number);
    if (entry.ends_with("+PTX")) build.ptx.push_back(number);
    build.flash |= entry.starts_with("90a");
  }
  if (!build.machine_code.empty()) build.ptx.push_back(std::ranges::max(build.machine_code));
  return build;
}

// Machine code runs on the later chips of its own major version, and PTX on all later chips.
int Build::image_for(const Hardware& hardware) const {
  const auto newest = [&](const std::vector<int>& images, int oldest) {
    int found = 0;
    for (const int image : images) {
      if (image >= oldest && image <= hardware.architecture) found = greater(found, image);
    }
    return found;
  };
  const int native = newest(machine_code, hardware.architecture / 10 * 10);
  return native != 0 ? native : newest(ptx, 0);
}

Selection select_kernel(const Problem& problem, const Request& request, const Hardware& hardware,
                        const Build& build) {
  if (problem.batch == 0 || problem.heads == 0 || problem.query_length == 0 ||
      problem.key_length == 0) {
    return {Kernel::Portable, "there are no scores to compute"};
  }
  if (const char* reason = obstacle_to_cuda(problem, hardware, build)) {
    return {Kernel::Portable, reason};
  }
  if (request.batch_invariant && request.direction == Direction::Forward) {
    return {Kernel::Portable, "no CUDA kernel is batch invariant"};
  }
  const char* obstacle = obstacle_to_flash(problem, request, hardware, build);
  if (request.direction == Direction::Forward && !request.has_mod &&
      decode_serves(problem, hardware) &&
      !(obstacle == nullptr && is_many_tiny_heads(problem, hardware))) {
    return {Kernel::Decode, "there are few queries for each KV head"};
  }
  if (obstacle != nullptr) return {Kernel::Efficient, obstacle};
  return {Kernel::Flash, "the GPU is sm_90, the dtype has 16 bits and the head dims are up to 256"};
}

StockKernel best_stock_kernel_beaten(Kernel kernel, DType dtype, bool has_mask,
                                     const Hardware& hardware, const Build& build) {
  if (kernel == Kernel::Portable) return StockKernel::Math;
  if (size_of(dtype) != 2 || (hardware.architecture == kHopper && build.flash)) {
    return StockKernel::Flash;
  }
  // From Blackwell on, cuDNN's own instructions outrun the sm_80 kernels even with a mask.
  return has_mask && hardware.architecture < kBlackwell ? StockKernel::Flash
                                                        : StockKernel::Efficient;
}

}  // namespace sdpa_ext
