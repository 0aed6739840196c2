// How a block takes work tiles from a WorkList. A whole warp does it.
#pragma once

#include "device/ptx/cache_policy.cuh"
#include "device/splits/work_list.h"
#include "device/tile/fragment.cuh"

namespace sdpa_ext {

// A block works through one list, and then helps with the other.
class WorkTaker {
 public:
  SDPA_DEVICE WorkTaker(const Problem& problem, const WorkList& list)
      : list_(list), sequences_(problem.batch) {
    if (list.is_even()) return;
    ptx::prefetch_to_l1(list.sequences + lesser(8 * tile::lane(), sequences_ - 1));
  }

  // Returns whether there was a tile left.
  SDPA_DEVICE bool take() { return list_.is_even() ? take_in_stride() : take_listed(); }

  ListedSequence listed;  // The tile's sequence,
  uint32_t index;         // and its place among that one's tiles.

 private:
  SDPA_DEVICE bool take_in_stride() {
    const uint32_t work_index = blockIdx.x + turn_++ * gridDim.x;
    const int batch = work_index / list_.even.end;
    listed = {0, batch, list_.even.splits, batch * list_.even.end};
    index = work_index % list_.even.end;
    return batch < sequences_;
  }

  SDPA_DEVICE bool take_listed() {
    WorkCounts& counts = *list_.counts;
    const uint32_t wide_end = counts.end[WorkCounts::kWide];
    const uint32_t narrow_end = counts.end[WorkCounts::kNarrow];
    const bool starts_narrow = blockIdx.x < counts.narrow_blocks;
    const bool takes_narrow = wide_end > 0 || starts_narrow;
    for (; turn_ < 2; ++turn_, place_ = 0) {
      const bool narrow = starts_narrow == (turn_ == 0);
      if (narrow ? narrow_end == wide_end || !takes_narrow : wide_end == 0) continue;
      uint32_t work_index = tile::lane() == 0 ? atomicAdd(&counts.next[narrow], 1) : 0;
      work_index = __shfl_sync(tile::kWholeWarp, work_index, 0);
      if (work_index >= (narrow ? narrow_end : wide_end)) continue;
      find_sequence(work_index);
      listed = list_.sequences[place_];
      index = work_index - (place_ > 0 ? list_.sequences[place_ - 1].end : 0);
      return true;
    }
    return false;
  }

  // Work indices only rise within a list. A lane looks at each of 32 sequences.
  SDPA_DEVICE void find_sequence(uint32_t work_index) {
    for (;; place_ += 32) {
      const int own = lesser(place_ + tile::lane(), sequences_ - 1);
      const uint32_t later = __ballot_sync(tile::kWholeWarp, list_.sequences[own].end > work_index);
      if (later == 0) continue;
      place_ += __ffs(later) - 1;
      return;
    }
  }

  const WorkList& list_;
  const int sequences_;
  int turn_ = 0;
  int place_ = 0;
};

}  // namespace sdpa_ext
