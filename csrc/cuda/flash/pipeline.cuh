// How a block's warps divide into a producer and consumers, and hand buffers to each other.
#pragma once

#include "cuda/flash/arguments.h"
#include "cuda/ptx/barrier.cuh"
#include "cuda/tile/fragment.cuh"

namespace sdpa_ext::flash {

// Consumer warpgroups come first and the producer warp last. With several consumers, the producer
// has a warpgroup to itself, in order to give them its registers. With one, several blocks share
// a multiprocessor instead.
template <int kWarpgroups, bool kLeanProducer>
struct Roles {
  static constexpr int kConsumerWarps = 4 * kWarpgroups;
  static constexpr int kThreads = 128 * kWarpgroups + (kWarpgroups > 1 ? 128 : 32);
  static constexpr int kProducerRegisters = kWarpgroups > 2 ? 32 : kLeanProducer ? 24 : 40;
  static constexpr int kRegistersAtLaunch = 512 / (kWarpgroups + 1) / 8 * 8;
  static constexpr int kConsumerRegisters =
      (kRegistersAtLaunch * (kWarpgroups + 1) - kProducerRegisters) / kWarpgroups / 8 * 8;

  // Calls consume(warp) in each consumer warp, and assist(0..3) in the others. The producer is 0.
  template <class Assistant, class Consumer>
  SDPA_DEVICE static void dispatch(Assistant assist, Consumer consume) {
    // The shuffle tells the compiler that the whole warp agrees.
    const int warp = __shfl_sync(tile::kWholeWarp, threadIdx.x / 32, 0);
    if (warp >= kConsumerWarps) {
      if constexpr (kWarpgroups > 1) ptx::shrink_registers<kProducerRegisters>();
      assist(warp - kConsumerWarps);
    } else {
      if constexpr (kWarpgroups > 1) ptx::grow_registers<kConsumerRegisters>();
      consume(warp);
    }
  }
};

// One lane arrives for its warp. The compiler leaves out the __syncwarp before it, knowing the warp
// to be converged, so racecheck cannot see that the other lanes are covered.
#ifdef SDPA_EXT_SANITIZE
constexpr int kArrivalsOfWarp = 32;
#else
constexpr int kArrivalsOfWarp = 1;
#endif

// Those who fill a buffer, or those who empty it.
struct Party {
  int arrivals;

  SDPA_DEVICE static Party thread() { return {1}; }
  SDPA_DEVICE static Party copying_lanes() { return {32}; }
  SDPA_DEVICE static Party warps(int count) { return {count * kArrivalsOfWarp}; }
};

// The barriers of kStages buffers that are filled and emptied in turn. Each side counts the items
// it has handled; item n lives in stage n % kStages. Whole warps call these.
template <int kStages>
class Ring {
 public:
  SDPA_DEVICE static uint32_t stage(uint32_t item) { return item % kStages; }

  // One thread calls this.
  SDPA_DEVICE void initialize(Party writers, Party readers) {
    for (int i = 0; i < kStages; ++i) {
      full_[i].initialize(writers.arrivals);
      empty_[i].initialize(readers.arrivals);
    }
  }

  SDPA_DEVICE void wait_until_empty(uint32_t item) { empty_[stage(item)].wait(parity(item) ^ 1); }
  SDPA_DEVICE void wait_until_full(uint32_t item) { full_[stage(item)].wait(parity(item)); }
  SDPA_DEVICE void mark_full(uint32_t item) { arrive(full_[stage(item)]); }
  // An arrival can overtake the warp's own loads from the stage, and TMA's next write can too. So
  // their results must have been used, or an async fence passed.
  SDPA_DEVICE void release(uint32_t item) { arrive(empty_[stage(item)]); }

  // For a side that is a single thread.
  SDPA_DEVICE ptx::Barrier& full(uint32_t item) { return full_[stage(item)]; }
  SDPA_DEVICE ptx::Barrier& empty(uint32_t item) { return empty_[stage(item)]; }

  // Waits for the item's stage. One lane then calls start(stage, barrier), which writes what it
  // has to say to shared memory, and starts loads that bring `bytes` to the barrier.
  template <class Start>
  SDPA_DEVICE void fill(uint32_t item, int bytes, Start start) {
    wait_until_empty(item);
    if (ptx::elect_one()) {
      start(stage(item), full_[stage(item)]);
      full_[stage(item)].arrive_expecting(bytes);
    }
    __syncwarp();
  }

  // Likewise for Party::copying_lanes(): each calls start(), which starts copies by cp.async.
  template <class Start>
  SDPA_DEVICE void fill_by_copies(uint32_t item, Start start) {
    wait_until_empty(item);
    start();
    full_[stage(item)].arrive_after_copies();
  }

 private:
  SDPA_DEVICE static uint32_t parity(uint32_t item) { return item / kStages % 2; }
  SDPA_DEVICE static void arrive(ptx::Barrier& barrier) {
    __syncwarp();
    if (kArrivalsOfWarp > 1 || ptx::elect_one()) barrier.arrive();
  }

  ptx::Barrier full_[kStages];
  ptx::Barrier empty_[kStages];
};

template <>
class Ring<0> {};

// Increments the counter once for the whole warp, and returns what it held.
SDPA_DEVICE uint32_t take_one(uint32_t* counter) {
  return __shfl_sync(tile::kWholeWarp, tile::lane() == 0 ? atomicAdd(counter, 1) : 0, 0);
}

// The block's next ticket; its first is its own index. No block waits for another, so any number
// of them may run. The whole producer warp calls this.
SDPA_DEVICE uint32_t next_ticket(const WorkQueue& queue, uint32_t ticket) {
  return (queue.taken != nullptr ? take_one(queue.taken) : ticket) + gridDim.x;
}

// `queries` and `keys` may reach past the sequence's ends.
SDPA_DEVICE Coverage coverage_of(const MaskSource& mask, const Problem& problem,
                                 const Sequence& sequence, int batch, int head, Interval queries,
                                 Interval keys) {
  if (!problem.has_mask()) return kClear;
  queries.end = lesser(queries.end, sequence.query_length);
  keys.end = lesser(keys.end, sequence.key_length);
  return mask.summary.coverage(batch, head, queries, keys);
}

struct Visit {
  int index;  // Negative when none is left.
  bool reads_mask;

  SDPA_DEVICE explicit operator bool() const { return index >= 0; }
};

// Walks a range of tiles, passing over those that the mask hides. The producer warp looks up 32
// tiles at a time, one to a lane.
template <bool kMayHaveMask>
class TileWalk {
 public:
  SDPA_DEVICE explicit TileWalk(Interval tiles) : rest_(tiles) {}

  template <class CoverageOfTile>
  SDPA_DEVICE Visit next(CoverageOfTile coverage_of_tile) {
    if constexpr (kMayHaveMask) {
      while (waiting_ == 0) {
        if (rest_.empty()) return {-1, false};
        const int tile = rest_.begin + tile::lane();
        const Coverage coverage = tile < rest_.end ? coverage_of_tile(tile) : kHidden;
        waiting_ = __ballot_sync(tile::kWholeWarp, coverage != kHidden);
        mixed_ = __ballot_sync(tile::kWholeWarp, coverage == kMixed);
        rest_.begin += 32;
      }
      const int bit = __ffs(waiting_) - 1;
      waiting_ &= waiting_ - 1;
      return {rest_.begin - 32 + bit, (mixed_ >> bit & 1) != 0};
    } else {
      return {rest_.empty() ? -1 : rest_.begin++, false};
    }
  }

 private:
  Interval rest_;
  uint32_t waiting_ = 0;
  uint32_t mixed_ = 0;
};

// What the producer tells the consumers about one step, in a word.
struct StepFlags {
  static constexpr uint32_t kLast = 1;       // Of its tile of work.
  static constexpr uint32_t kReadsMask = 2;  // The mask is mixed here.
  static constexpr uint32_t kFirstEdge = 4;  // Shifted by the warpgroup: not all is visible to it.

  uint32_t bits;

  SDPA_DEVICE bool last() const { return bits & kLast; }
  SDPA_DEVICE bool reads_mask() const { return bits & kReadsMask; }
  SDPA_DEVICE bool on_edge(int warpgroup) const { return bits & (kFirstEdge << warpgroup); }

  template <int kWarpgroups, class SeesAll>
  SDPA_DEVICE static StepFlags of(Visit visit, bool last, SeesAll sees_all) {
    uint32_t bits = (last ? kLast : 0) | (visit.reads_mask ? kReadsMask : 0);
#pragma unroll
    for (int warpgroup = 0; warpgroup < kWarpgroups; ++warpgroup) {
      if (!sees_all(warpgroup)) bits |= kFirstEdge << warpgroup;
    }
    return {bits};
  }
};

}  // namespace sdpa_ext::flash
