#include "plan/select.h"

#include <algorithm>
#include <charconv>

#include "plan/decode_plan.h"
#include "plan/packing.h"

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
  return nullptr;
}

const char* obstacle_to_hopper(const Request& request, const Hardware& hardware,
                               const Build& build) {
  if (request.family == Family::Efficient) return "the efficient family was asked for";
  if (hardware.architecture != kHopper) return "the flash kernels need sm_90";
  if (!build.flash) return "this build has no flash kernels";
  return nullptr;
}

const char* obstacle_to_float32_flash(const Problem& problem, const Request& request) {
  if (widest_dim(problem) > kMaxFloat32FlashHeadDim) {
    return "a float32 head dim is over 128";
  }
  if (request.has_mod) return "the flash kernels take no mod in float32";
  if (problem.is_paged()) return "the flash kernels read no pages in float32";
  // These would leave half of a block idle, and not repay the copy of the keys.
  return problem.query_length <= 64 ? "a float32 call has at most 64 queries" : nullptr;
}

const char* obstacle_to_flash(const Problem& problem, const Request& request,
                              const Hardware& hardware, const Build& build) {
  if (const char* reason = obstacle_to_hopper(request, hardware, build)) return reason;
  if (problem.dtype == DType::Float32) return obstacle_to_float32_flash(problem, request);
  if (widest_dim(problem) > kMaxFlashHeadDim) {
    return "a head dim is over 256";
  }
  return nullptr;
}

// Of a call that both families serve, or null.
const char* why_efficient_is_faster(const Problem& problem, const Request& request,
                                    const Hardware& hardware) {
  if (request.has_mod || problem.is_paged()) return nullptr;
  const auto [shorter, longer] = std::minmax(problem.query_length, problem.key_length);
  if (problem.dtype == DType::Float32) {
    if (problem.key_length <= 32) return "a float32 call has at most 32 keys";
    const bool is_small = widest_dim(problem) > 64 && longer <= 128 &&
                          int64_t{problem.batch} * problem.heads <= hardware.multiprocessors;
    return is_small ? "a float32 call is too small to repay a copy of its keys" : nullptr;
  }
  // The flash rows for these are 256 wide, and their backward has 128 keys in a tile.
  const bool is_short = (request.direction == Direction::Forward ? longer : shorter) <= 64;
  return is_short && widest_dim(problem) > 128 && (problem.has_mask() || problem.has_dropout())
             ? "short sequences have a mask or dropout, and a head dim over 128"
             : nullptr;
}

// Whether a flash forward with packed heads can run. It repeats bit for bit.
bool can_pack(const Problem& problem, const Request& request, const Hardware& hardware,
              const Build& build) {
  const bool dims_fit = widest_dim(problem) <= kMaxFlashHeadDim || is_latent(problem);
  return request.direction == Direction::Forward && !request.has_mod && !problem.has_dropout() &&
         dims_fit && size_of(problem.dtype) == 2 &&
         obstacle_to_hopper(request, hardware, build) == nullptr;
}

// Of a call that both serve. The flash kernel loads more keys ahead and starts no block for a head,
// but unless it packs them, each of a group's heads reads the keys again.
bool flash_outruns_decoding(const Problem& problem, const Hardware& hardware) {
  if (problem.is_paged()) return packing_outruns_decoding(problem);
  if (problem.changes_scores() || !problem.scale_can_wait()) return false;
  const int64_t batch_heads = int64_t{problem.batch} * problem.heads;
  if (problem.has_mask()) {
    // Several blocks of a tiny row share a multiprocessor, but a bool mask must first become bits.
    const bool is_tiny = problem.key_length <= 64 && widest_dim(problem) <= 64;
    return is_tiny && problem.group_size() == 1 &&
           (problem.mask.dtype == problem.dtype ||
            (problem.mask.dtype == DType::Bool && batch_heads >= 4 * hardware.multiprocessors));
  }
  if (gains_by_packing(problem)) return true;
  if (batch_heads <= hardware.multiprocessors && problem.key_length <= 2048) return true;
  // Narrow heads decode faster only while one warp holds all the queries.
  const bool is_light =
      widest_dim(problem) <= 32 && problem.query_length <= DecodeTiling::kRowsPerWarp;
  const bool suits_many_keys = !lengths_may_differ(problem) && !is_light;
  return problem.group_size() == 1 && (suits_many_keys || problem.key_length <= 64);
}

const char* obstacle_to_paged_flash(const Problem& problem) {
  if (problem.has_dropout()) return "a paged call has dropout";
  const bool loads_are_large = problem.pages.width == 1 || problem.pages.size.value() % 8 == 0;
  return loads_are_large ? nullptr : "the page size is no multiple of 8";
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
  const bool packs = can_pack(problem, request, hardware, build);
  if (request.batch_invariant && request.direction == Direction::Forward) {
    return packs ? Selection{Kernel::Flash, "it is batch invariant"}
                 : Selection{Kernel::Portable, "no CUDA kernel is batch invariant for this call"};
  }
  if (packs && is_latent(problem)) return {Kernel::Flash, "the value is a view of a wide key"};
  if (widest_dim(problem) > kMaxEfficientHeadDim) {
    return {Kernel::Portable, "a head dim is over 512"};
  }
  const char* obstacle = obstacle_to_flash(problem, request, hardware, build);
  if (obstacle == nullptr && problem.is_paged()) obstacle = obstacle_to_paged_flash(problem);
  if (obstacle == nullptr) obstacle = why_efficient_is_faster(problem, request, hardware);
  if (request.direction == Direction::Forward && !request.has_mod &&
      decode_serves(problem, hardware) &&
      !(obstacle == nullptr && flash_outruns_decoding(problem, hardware))) {
    return {Kernel::Decode, "there are few queries for each KV head"};
  }
  if (obstacle != nullptr) return {Kernel::Efficient, obstacle};
  return {Kernel::Flash, "the GPU is sm_90, and the flash kernels serve the head dims"};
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
