#include "plan/select.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <tuple>

#include "plan/decode_plan.h"
#include "plan/efficient_choice.h"
#include "plan/flash_choice.h"
#include "plan/flash_tiles.h"

namespace sdpa_ext {
namespace {

constexpr int kAmpere = 80;
constexpr int kHopper = 90;
constexpr int kBlackwell = 100;

constexpr Selection kFlash{Kernel::Flash,
                           "the GPU is sm_90, and the flash kernels serve the head dims"};
constexpr Selection kDecode{Kernel::Decode, "there are few queries for each KV head"};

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
  if (problem.widest_dim() > kMaxFloat32FlashHeadDim) {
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
  if (problem.widest_dim() > kMaxFlashHeadDim) {
    return "a head dim is over 256";
  }
  return nullptr;
}

// Of a float32 call that both families serve, or null. It is the same in both directions.
const char* why_efficient_is_faster(const Problem& problem, const Hardware& hardware) {
  if (problem.key_length <= 32) return "a float32 call has at most 32 keys";
  // The host takes longer than this to launch the copy and the flash forward.
  constexpr double kMicroseconds = 18;
  const bool is_small =
      greater(problem.query_length, problem.key_length) <= 128 ||
      efficient::choose(problem, /*backward=*/false, hardware).microseconds < kMicroseconds;
  return is_small ? "a float32 call is too small to repay a copy of its keys" : nullptr;
}

// Whether a flash forward with packed heads can run, at some head dim. It repeats bit for bit.
bool can_pack(const Problem& problem, const Request& request, const Hardware& hardware,
              const Build& build) {
  return request.direction == Direction::Forward && !request.has_mod && !problem.has_dropout() &&
         size_of(problem.dtype) == 2 && obstacle_to_hopper(request, hardware, build) == nullptr;
}

// Of a call that both serve. The flash kernel loads more keys ahead and starts no block for a head,
// but unless it packs them, each of a group's heads reads the keys again.
bool flash_outruns_decoding(const Problem& problem, const Hardware& hardware) {
  if (problem.is_paged()) return packing_outruns_decoding(problem);
  if (!has_plain_scores(problem)) return false;
  if (gains_by_packing(problem)) return true;
  // Decoding is faster only while one warp holds all the queries.
  const bool has_one_warp = problem.query_length <= DecodeTiling::kRowsPerWarp;
  const bool is_light = problem.widest_dim() <= 32;
  // Flash gives each head a whole number of multiprocessors, and idle ones load nothing.
  const int64_t heads = int64_t{problem.batch} * problem.heads, places = hardware.multiprocessors;
  const bool idles =
      heads <= places && 8 * (places % heads) > places && problem.widest_dim() <= 128;
  const bool suits_many_keys =
      !lengths_may_differ(problem) && !((is_light || idles) && has_one_warp);
  return problem.group_size() == 1 && (suits_many_keys || problem.key_length <= 64);
}

// Of a call that decoding serves. In float32 it splits long tiles that few keys leave empty, which
// only packing over two heads in a block repays.
bool efficient_outruns_decoding(const Problem& problem, const Hardware& hardware) {
  if (problem.dtype != DType::Float32 || problem.is_paged() || problem.key_length > 32 ||
      problem.widest_dim() > 64) {
    return false;
  }
  return problem.group_size() <= 2 * plan_decode(problem, hardware).units_per_kv_head;
}

const char* obstacle_to_paged_flash(const Problem& problem) {
  if (problem.has_dropout()) return "a paged call has dropout";
  const bool loads_are_large = problem.pages.width == 1 || problem.pages.size.value() % 8 == 0;
  return loads_are_large ? nullptr : "the page size is no multiple of 8";
}

// The estimates know the batch's work, and the kernels that would do it.
bool can_estimate(const Problem& problem, const Request& request) {
  return !request.has_mod && size_of(problem.dtype) == 2 && !problem.is_paged() &&
         !problem.is_ragged() && problem.key_lengths == nullptr;
}

// Of a forward with a head dim over 256. The wide kernel skips nothing that a mask hides.
bool wide_flash_is_faster(const Problem& problem, const Request& request,
                          const Hardware& hardware) {
  const FlashTile* row = find_row(kForwardTiles, problem, VariantName::PackedGeneral);
  if (row == nullptr || request.keeps_family) return row != nullptr;
  if (problem.has_mask() && problem.mask.head_stride == 0 && problem.key_length > 256) return false;
  return flash::estimate_wide(*row, problem, hardware) <
         efficient::choose(problem, /*backward=*/false, hardware).microseconds;
}

// Whether a call is short. A flash forward that packs heads has no estimate.
bool is_chosen_by_estimates(const Problem& problem, bool forward, const Hardware& hardware) {
  if (!forward) return efficient::is_short(problem, /*backward=*/true);
  if (gains_by_packing(problem)) return false;
  return efficient::is_short(problem, /*backward=*/false) ||
         (decode_serves(problem, hardware) && is_short_for_decoding(problem));
}

// Of a short call that the flash kernels serve. The others start sooner, have smaller tiles, and
// read a mask as it is.
Selection fastest_kernel(const Problem& problem, const Request& request, const Hardware& hardware) {
  const bool backward = request.direction == Direction::Backward;
  const auto route =
      mask_gradient_route(problem, request.learns_mask ? problem.mask : ScoreTensor{});
  auto [flash_row, least] =
      backward
          ? flash::choose_backward(kBackwardTiles, problem, backward_variant_for(problem, route),
                                   route, false, hardware)
          : flash::choose_forward(kForwardTiles, problem, variant_for(problem), hardware);
  Selection fastest = kFlash;
  // The layout of a mask's gradient, which is not known here, may call for another row.
  if (flash_row != nullptr && !request.learns_mask) {
    fastest.row = flash_row - (backward ? kBackwardTiles.data() : kForwardTiles.data());
  }

  const efficient::Choice choice = efficient::choose(problem, backward, hardware);
  const double microseconds =
      choice.microseconds + (request.learns_mask ? efficient::estimate_mask_gradient(problem) : 0);
  // Up to head dim 128, their usual rows are no match for the flash kernels'.
  const bool is_alternative =
      microseconds < least && efficient::kTiles[choice.queries.row].is_alternative;
  if (microseconds < least && (is_alternative || problem.widest_dim() > 128)) {
    least = microseconds;
    fastest = {Kernel::Efficient, "its small tiles suit so short a call",
               backward && !is_alternative ? -1 : choice.queries.row};
  }
  if (backward || !decode_serves(problem, hardware)) return fastest;
  const DecodePlan plan = plan_decode(problem, hardware);
  return estimate_decode(plan, problem, hardware) < least
             ? Selection{kDecode.kernel, kDecode.reason, plan.row}
             : fastest;
}

// All that `fastest_kernel` reads.
auto question_of(const Problem& problem, const Request& request, const Hardware& hardware) {
  const ScoreTensor& mask = problem.mask;
  const Window& window = problem.window;
  return std::tuple(request.direction, problem.query_length, problem.key_length, problem.batch,
                    problem.heads, problem.kv_heads, problem.head_dim, problem.value_dim,
                    problem.dtype, window.left, window.right, window.lower_right,
                    variant_for(problem), problem.has_dropout(),
                    problem.count(OptionEffect::Transforms), problem.has_mask(), tma_can_read(mask),
                    mask.dtype, mask.batch_stride, mask.head_stride, mask.query_stride,
                    mask.key_stride, request.learns_mask, hardware);
}

// The estimates would be a tenth of a short call's host time, and a model asks the same in each
// layer.
Selection recall_fastest_kernel(const Problem& problem, const Request& request,
                                const Hardware& hardware) {
  const auto question = question_of(problem, request, hardware);
  thread_local std::array<std::pair<std::remove_const_t<decltype(question)>, Selection>, 8>
      recent{};
  thread_local unsigned answered = 0;
  for (const auto& [asked, answer] : recent) {
    if (asked == question) return answer;
  }
  const Selection answer = fastest_kernel(problem, request, hardware);
  recent[answered++ % recent.size()] = {question, answer};
  return answer;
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
    return packs && (!is_wide(problem) || is_latent(problem))
               ? Selection{Kernel::Flash, "it is batch invariant"}
               : Selection{Kernel::Portable, "no CUDA kernel is batch invariant for this call"};
  }
  if (packs && is_latent(problem)) return {Kernel::Flash, "the value is a view of a wide key"};
  if (problem.widest_dim() > kMaxEfficientHeadDim) {
    return {Kernel::Portable, "a head dim is over 512"};
  }
  const char* obstacle = obstacle_to_flash(problem, request, hardware, build);
  if (obstacle == nullptr && problem.is_paged()) obstacle = obstacle_to_paged_flash(problem);
  const bool forward = request.direction == Direction::Forward;
  if (can_estimate(problem, request)) {
    if (is_wide(problem) && packs) {
      return wide_flash_is_faster(problem, request, hardware)
                 ? kFlash
                 : Selection{Kernel::Efficient, "a head dim is over 256, and it is as fast here"};
    }
    if (obstacle == nullptr && !request.keeps_family &&
        is_chosen_by_estimates(problem, forward, hardware)) {
      return recall_fastest_kernel(problem, request, hardware);
    }
  }
  if (obstacle == nullptr && problem.dtype == DType::Float32 && !request.keeps_family) {
    obstacle = why_efficient_is_faster(problem, hardware);
  }
  if (forward && !request.has_mod && decode_serves(problem, hardware) &&
      !(obstacle == nullptr && flash_outruns_decoding(problem, hardware)) &&
      (request.keeps_family || !efficient_outruns_decoding(problem, hardware))) {
    return kDecode;
  }
  return obstacle != nullptr ? Selection{Kernel::Efficient, obstacle} : kFlash;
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
