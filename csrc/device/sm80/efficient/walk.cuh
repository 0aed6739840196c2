// The streamed tiles that a block must visit, and what each means for a warp.
#pragma once

#include "device/sm80/efficient/arguments.h"
#include "device/sm80/efficient/products.cuh"

namespace sdpa_ext::efficient {

// One streamed tile. Columns start at multiples of 16, which leaves four bits for the flags.
struct Step {
  static constexpr int kExists = 1;  // The block has work here. The other flags are the warp's.
  static constexpr int kSeen = 2;    // Some score counts.
  static constexpr int kMasked = 4;  // The mask matters.
  static constexpr int kEdge = 8;    // The band or the last key passes through.

  int column_and_flags;
  int head;  // The query head.

  SDPA_DEVICE int first_column() const { return column_and_flags & ~15; }
  SDPA_DEVICE bool is(int flags) const { return column_and_flags & flags; }
};

// The flags of one team's rows against a tile, or 0 if none of those scores counts.
template <class Shape>
SDPA_DEVICE int team_flags(const Arguments& arguments, const Work& work, int team, int head,
                           int first_column) {
  const Sequence& sequence = work.sequence;
  const int first_row = work.first_row + team * Shape::kWarpRows;
  const Interval rows{first_row, first_row + Shape::kWarpRows};
  const Interval columns{first_column, first_column + Shape::kColumns};
  const Interval queries = Shape::kTransposed ? columns : rows;
  const Interval keys = Shape::kTransposed ? rows : columns;
  const Interval band = sequence.keys_seen_by(queries);
  if (lesser(keys.end, band.end) <= greater(keys.begin, band.begin)) return 0;

  constexpr int kQueries = Shape::kTransposed ? Shape::kColumns : Shape::kWarpRows;
  constexpr int kKeys = Shape::kTransposed ? Shape::kWarpRows : Shape::kColumns;
  const Coverage coverage = Shape::Variant::Blocks::template coverage<kQueries, kKeys>(
      arguments.blocks, sequence, work.batch, head, queries.begin, keys.begin);
  if (coverage == kEmpty) return 0;
  const bool padded = Shape::Variant::kHidesPadding && queries.end > sequence.query_length;
  return Step::kSeen | (coverage == kPartial ? Step::kMasked : 0) |
         (sequence.sees_all(queries, keys) && !padded ? 0 : Step::kEdge);
}

template <class Shape>
SDPA_DEVICE Step classify_tile(const Arguments& arguments, const Work& work, Warp<Shape> warp,
                               int head, int first_column) {
  Step step{first_column, head};
#pragma unroll 1
  for (int team = 0; team < Shape::kRows / Shape::kWarpRows; ++team) {
    const int flags = team_flags<Shape>(arguments, work, team, head, first_column);
    if (flags != 0) step.column_and_flags |= Step::kExists;
    if (team == warp.team()) step.column_and_flags |= flags;
  }
  return step;
}

// Goes through the band's tiles in order, in a transposed pass once for each query head of the
// group. A warp classifies 32 of them at a time, one to a lane, so empty ones cost next to
// nothing. The tiles are dealt in rotation to gridDim.y blocks.
template <class Shape>
class Walk {
 public:
  SDPA_DEVICE Walk(const Arguments& arguments, const Work& work, Warp<Shape> warp)
      : arguments_(arguments), work_(work), warp_(warp) {}

  // After the last tile, a step that does not exist.
  SDPA_DEVICE Step next() {
    while (pending_ == 0) {
      if (!classify_more()) return {0, 0};
    }
    const int holder = __ffs(pending_) - 1;
    pending_ &= pending_ - 1;
    return {__shfl_sync(tile::kWholeWarp, own_.column_and_flags, holder),
            Shape::kTransposed ? __shfl_sync(tile::kWholeWarp, own_.head, holder) : work_.head};
  }

 private:
  SDPA_DEVICE bool classify_more() {
    const Interval rows{work_.first_row, work_.first_row + Shape::kRows};
    const Interval tiles = tiles_covering(Shape::kTransposed ? work_.sequence.queries_seeing(rows)
                                                             : work_.sequence.keys_seen_by(rows),
                                          Shape::kColumns);
    const unsigned heads = Shape::kTransposed ? arguments_.problem.group_size() : 1;
    const unsigned count = tiles.size();
    if (classified_ >= heads * count) return false;

    const unsigned index = classified_ + tile::lane() * gridDim.y;
    own_ = {0, 0};
    if (index < heads * count) {
      const int member = Shape::kTransposed ? index / count : 0;
      const int first_column = (tiles.begin + index - member * count) * Shape::kColumns;
      own_ = classify_tile(arguments_, work_, warp_, work_.head * heads + member, first_column);
    }
    pending_ = __ballot_sync(tile::kWholeWarp, own_.is(Step::kExists));
    classified_ += 32 * gridDim.y;
    return true;
  }

  const Arguments& arguments_;
  const Work& work_;
  Warp<Shape> warp_;
  unsigned classified_ = blockIdx.y;
  uint32_t pending_ = 0;  // The lanes whose steps are still to come.
  Step own_{0, 0};
};

}  // namespace sdpa_ext::efficient
