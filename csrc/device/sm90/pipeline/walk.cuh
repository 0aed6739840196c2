// How a producer warp finds its next tile of work and that tile's steps, and tells the consumers.
#pragma once

#include "device/ptx/hints.cuh"
#include "device/sm90/pipeline/mask_source.h"
#include "device/sm90/pipeline/schedule.h"
#include "device/tile/fragment.cuh"

namespace sdpa_ext::flash {

// Increments the counter once for the whole warp, and returns what it held.
SDPA_DEVICE uint32_t take_one(uint32_t* counter) {
  return __shfl_sync(tile::kWholeWarp, tile::lane() == 0 ? atomicAdd(counter, 1) : 0, 0);
}

// The block's next work tile; its first is its own index. No block waits for another, so any number
// of them may run. The whole producer warp calls this.
SDPA_DEVICE uint32_t next_work_index(const WorkQueue& queue, uint32_t work_index) {
  return (queue.taken != nullptr ? take_one(queue.taken) : work_index) + gridDim.x;
}

struct Visit {
  int index;  // Negative when none is left.
  bool partial;

  SDPA_DEVICE explicit operator bool() const { return index >= 0; }
};

// Walks a range of tiles, passing over those that the mask hides. The producer warp looks up 32
// tiles at a time, one to a lane.
template <bool kSparse>
class TileWalk {
 public:
  SDPA_DEVICE explicit TileWalk(Interval tiles) : rest_(tiles) {}

  template <class CoverageOfTile>
  SDPA_DEVICE Visit next(CoverageOfTile coverage_of_tile) {
    if constexpr (kSparse) {
      while (waiting_ == 0) {
        if (rest_.empty()) return {-1, false};
        // Otherwise what follows from the lane is kept across the walk, and spilled.
        const int tile = rest_.begin + ptx::pinned(threadIdx.x) % 32;
        const Coverage coverage = tile < rest_.end ? coverage_of_tile(tile) : kEmpty;
        waiting_ = __ballot_sync(tile::kWholeWarp, coverage != kEmpty);
        partial_ = __ballot_sync(tile::kWholeWarp, coverage == kPartial);
        rest_.begin += 32;
      }
      const int bit = __ffs(waiting_) - 1;
      waiting_ &= waiting_ - 1;
      return {rest_.begin - 32 + bit, (partial_ >> bit & 1) != 0};
    } else {
      return {rest_.empty() ? -1 : rest_.begin++, false};
    }
  }

 private:
  Interval rest_;
  uint32_t waiting_ = 0;
  uint32_t partial_ = 0;
};

// What the producer tells the consumers about one step, in a word.
struct StepFlags {
  static constexpr uint32_t kLast = 1;       // Of its tile of work.
  static constexpr uint32_t kIsPartial = 2;  // The mask matters here.
  static constexpr uint32_t kFirstEdge = 4;  // Shifted by the warpgroup: not all is visible to it.

  uint32_t bits;

  SDPA_DEVICE bool last() const { return bits & kLast; }
  SDPA_DEVICE bool partial() const { return bits & kIsPartial; }
  SDPA_DEVICE bool on_edge(int warpgroup) const { return bits & (kFirstEdge << warpgroup); }

  template <int kWarpgroups, class SeesAll>
  SDPA_DEVICE static StepFlags of(Visit visit, bool last, const MaskSource& mask,
                                  SeesAll sees_all) {
    constexpr uint32_t kAllEdges = ((1 << kWarpgroups) - 1) * kFirstEdge;
    const uint32_t if_partial = mask.route == MaskRoute::Bits ? kAllEdges : kIsPartial;
    uint32_t bits = (last ? kLast : 0) | (visit.partial ? if_partial : 0);
#pragma unroll
    for (int warpgroup = 0; warpgroup < kWarpgroups; ++warpgroup) {
      if (!sees_all(warpgroup)) bits |= kFirstEdge << warpgroup;
    }
    return {bits};
  }
};

}  // namespace sdpa_ext::flash
