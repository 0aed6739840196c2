// Makes the map of the blocks that a mask hides.
#include "device/mask/scan.cuh"
#include "device/mask/score_bound.cuh"
#include "launch/element.cuh"
#include "launch/mask_bits.h"
#include "launch/runtime.h"
#include "launch/user_mod.h"
#include "plan/scan_plan.h"

namespace sdpa_ext::cuda {
namespace {

using namespace scan;

template <class Bits, int kTeam>
void launch_scan(const Scan& scan, Context& context) {
  const dim3 blocks(scan.plan.band_count(), scan.plan.blocks_per_band());
  const int teams = clamp(scan.plan.columns_per_block, 128 / kTeam, kMostThreads / kTeam);
  const int threads = round_up(teams * kTeam, 32);
  launch<scan_mask_kernel<Bits, kTeam>>({blocks, threads}, context, scan);
  if constexpr (sizeof(Bits) > 1) {
    if (blocks.y > 1 && scan.format.has_near_inf_values()) {
      launch<settle_mask_kernel<Bits>>({blocks.x, kMostThreads, LaunchOrder::Early}, context, scan);
    }
  }
}

// A warp reads a mask block, unless the mask block is one row: then a vector for each lane of a
// team covers it.
template <class Bits>
void launch_scan(const Scan& scan, Context& context) {
  if (scan.problem.mask.query_stride == 0) {
    launch_scan<Bits, kSide * sizeof(Bits) / sizeof(uint4)>(scan, context);
  } else {
    launch_scan<Bits, 32>(scan, context);
  }
}

}  // namespace

BlockMap map_blocks(const Problem& problem, Context& context) {
  if (context.mod != nullptr) return context.mod->map_blocks(problem, context);
  if (!problem.has_mask()) return {.everywhere = kFull};
  if (!scan_can_pay(problem)) return {.everywhere = kPartial};
  const ScanPlan plan = plan_scan(problem, context.hardware);
  const bool bounds_scores = score_bound_can_pay(problem);
  uint8_t* entries = context.allocate<uint8_t>(plan.entry_count() + plan.band_count());
  const Scan scan{problem, plan, mask_format(problem.mask.dtype, bounds_scores), entries,
                  entries + plan.entry_count()};
  switch (size_of(problem.mask.dtype)) {
    case 1:
      launch_scan<uint8_t>(scan, context);
      break;
    case 2:
      launch_scan<uint16_t>(scan, context);
      break;
    default:
      launch_scan<uint32_t>(scan, context);
  }
  if (bounds_scores) {
    const dim3 blocks(kBlocksPerMultiprocessor * context.hardware.multiprocessors);
    with_any_element(problem.dtype, [&]<class Element>() {
      launch<score_bound_kernel<Element>>({blocks, kThreads, LaunchOrder::Early}, context, scan);
    });
  }
  return plan.map(entries);
}

BlockMap map_bool_mask(const Problem& problem, bool transposed_too, MaskBits& bits,
                       Context& context) {
  const ScanPlan plan = plan_scan(problem, context.hardware);
  bits = {{}, plan.bands, plan.columns};
  uint8_t* entries = allocate_map_and_bits(plan.entry_count(), plan.entry_count(),
                                           1 + transposed_too, bits, context);
  launch_scan<uint8_t>({.problem = problem, .plan = plan, .entries = entries, .bits = bits},
                       context);
  return plan.map(entries);
}

}  // namespace sdpa_ext::cuda
