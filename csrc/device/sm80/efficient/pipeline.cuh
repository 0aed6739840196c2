// Brings a block's operands into shared memory, and streams tiles past the resident rows.
#pragma once

#include "device/sm80/efficient/sources.cuh"
#include "device/sm80/efficient/walk.cuh"

namespace sdpa_ext::efficient {

// A streamed pair of tiles: key and value, or query and grad_out.
template <class Shape>
struct Stage {
  static constexpr int kFirstOffset = Shape::kConfig.stage_offset(0);
  static constexpr int kTileBytes = Shape::kConfig.tile_bytes(Shape::kColumns);
  static constexpr int kLseDeltaOffset = Shape::kConfig.lse_delta_offset();

  int index;

  SDPA_DEVICE StreamedTile<Shape> tile(int which) const {
    return StreamedTile<Shape>(kFirstOffset + (2 * index + which) * kTileBytes);
  }

  SDPA_DEVICE Stage next() const { return {Shape::kStages - 1 - index}; }

  // The LSE and delta of the queries in play, be they streamed or resident.
  SDPA_DEVICE LseAndDelta* lse_delta() const {
    return reinterpret_cast<LseAndDelta*>(shared_memory() + kLseDeltaOffset) +
           (Shape::kTransposed ? index * Shape::kColumns : 0);
  }
};

template <class Shape>
class Pipeline {
 public:
  SDPA_DEVICE Pipeline(const Arguments& arguments, const Work& work, Warp<Shape> warp)
      : resident{{warp, 0}, {warp, 1}},
        arguments_(arguments),
        work_(work),
        warp_(warp),
        sources_(arguments, work) {}

  // Calls visit(step, stage) on each tile that the warp sees. With two stages a tile costs one
  // barrier, which both publishes this tile and shows that all have left the one before.
  template <class Visitor>
  SDPA_DEVICE void for_each_tile(Visitor visit) {
    for_each_tile([] {}, visit);
  }

  // `meanwhile` runs while the first loads are on their way, or without any if there is no tile.
  template <class Meanwhile, class Visitor>
  SDPA_DEVICE void for_each_tile(Meanwhile meanwhile, Visitor visit) {
    Walk<Shape> walk(arguments_, work_, warp_);
    Step step = walk.next();
    if (step.is(Step::kExists)) fetch_first(step);
    meanwhile();
    if (!step.is(Step::kExists)) return;
    settle(step);
    Stage<Shape> stage{0};
    do {
      await(stage);
      const Step following = walk.next();
      const Stage<Shape> next_stage = stage.next();
      if (Shape::kStages == 2 && following.is(Step::kExists)) fetch(following, next_stage);
      if (step.is(Step::kSeen)) {
        visit(step, stage);
      } else {
        warp_.meet_team();
      }
      if (Shape::kStages == 1 && following.is(Step::kExists)) {
        __syncthreads();
        fetch(following, next_stage);
      }
      step = following;
      stage = next_stage;
    } while (step.is(Step::kExists));
  }

  // Loads the resident rows, and starts on the first tile.
  SDPA_DEVICE void start(Step step) {
    fetch_first(step);
    settle(step);
  }

  SDPA_DEVICE void await(Stage<Shape> stage) {
    if (!kStaggers || arriving_) prepare(stage);
    __syncthreads();
  }

  // A visitor calls it after its score products. A block that has its multiprocessor to itself
  // would leave the tensor cores idle while it splits a tile, so half its warps split theirs here.
  SDPA_DEVICE void look_ahead(Stage<Shape> stage) {
    if (kStaggers && arriving_ && warp_.index >= Shape::kWarps / 2) prepare(stage.next());
  }

  Resident<Shape> resident[2];  // A forward uses the first alone.

 private:
  static constexpr bool kStaggers =
      Shape::kSplit && Shape::kStages == 2 && Shape::kBlocksPerSm == 1 && !Shape::kInRegisters;

  SDPA_DEVICE void fetch_first(Step step) {
    if constexpr (Shape::kTransposed) {
      sources_.fetch_keys(resident[0].tile, resident[1].tile, work_.first_row);
    } else {
      sources_.template fetch_queries<Shape::kRows>(resident[0].tile, resident[1].tile,
                                                    Stage<Shape>{0}.lse_delta(), work_.head,
                                                    work_.first_row);
    }
    if constexpr (!Shape::kInRegisters) fetch(step, {0});
  }

  // Splits the resident rows, or moves them to registers.
  SDPA_DEVICE void settle(Step step) {
    if constexpr (Shape::kInRegisters || Shape::kSplit) {
      ptx::wait_for_copies<Shape::kInRegisters ? 0 : 1>();
      resident[0].tile.prepare();
      if constexpr (Shape::kBackward) resident[1].tile.prepare();
    }
    if constexpr (Shape::kInRegisters) {
      __syncthreads();
      resident[0].move_to_registers();
      if constexpr (Shape::kBackward) resident[1].move_to_registers();
      __syncthreads();
      fetch(step, {0});
    }
  }

  SDPA_DEVICE void prepare(Stage<Shape> stage) {
    ptx::wait_for_copies<0>();
    stage.tile(0).prepare();
    stage.tile(1).prepare();
    arriving_ = false;
  }

  SDPA_DEVICE void fetch(Step step, Stage<Shape> stage) {
    arriving_ = true;
    if constexpr (Shape::kTransposed) {
      sources_.template fetch_queries<Shape::kColumns>(
          stage.tile(0), stage.tile(1), stage.lse_delta(), step.head, step.first_column());
    } else {
      sources_.fetch_keys(stage.tile(0), stage.tile(1), step.first_column());
    }
  }

  const Arguments& arguments_;
  const Work& work_;
  Warp<Shape> warp_;
  const Sources<Shape> sources_;
  bool arriving_ = false;  // The warp has fetched a stage, and not yet prepared it.
};

}  // namespace sdpa_ext::efficient
