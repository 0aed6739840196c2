// A forward's work tiles, planned on the device from lengths that the host never reads.
//
// A tile packs several query heads of one KV head, so that their keys are read once. Sequences are
// listed longest first, and the keys of those that would outlast the rest are split. A sequence is
// `narrow` if one tile holds all its queries. Those are bound by memory and the `wide` ones by
// arithmetic, so they form two lists, which different blocks work through at the same time.
#pragma once

#include "device/splits/results.h"

namespace sdpa_ext {

// Row r of a tile is head r % heads of query r / heads.
struct Packing {
  Divisor heads;
  Divisor queries;
  Divisor keys;         // In a step.
  int packs;            // Tiles side by side that take all the heads.
  Divisor inner_packs;  // As many as run together, tile by tile, and share the L2 cache.

  SDPA_HOST_DEVICE int rows() const { return heads.value() * queries.value(); }
  SDPA_HOST_DEVICE int tiles(int query_length) const {
    return (query_length + queries.value() - 1) / queries;
  }
};

// What a sequence asks of each pack of heads.
struct Demand {
  int tiles;
  int most_steps;  // Of a tile.
  float steps;     // Of all the tiles, roughly.

  SDPA_HOST_DEVICE static Demand of(const Sequence& sequence, const Packing& packing) {
    const int tiles = packing.tiles(sequence.query_length);
    if (tiles == 0) return {};
    const auto steps_of = [&](int tile) {
      const int queries = packing.queries.value();
      const Interval keys = sequence.keys_seen_by({tile * queries, (tile + 1) * queries});
      return keys.empty() ? 1 : (keys.end - 1) / packing.keys - keys.begin / packing.keys + 1;
    };
    const int middle = steps_of(tiles / 2);
    return {tiles, greater(middle, greater(steps_of(0), steps_of(tiles - 1))),
            static_cast<float>(tiles) * middle};
  }

  SDPA_HOST_DEVICE bool is_narrow() const { return tiles <= 1; }
  SDPA_HOST_DEVICE int splits(int split_steps) const {
    return most_steps > split_steps ? ceil_div(most_steps, split_steps) : 1;
  }
};

constexpr int kNeverSplit = kMaxLength;

// The most steps that a block takes of one tile's keys, out of `all_steps`. sum(f) adds f(demand)
// over all the packs of all the sequences. Each split needs one of `slots`.
template <class Sum>
SDPA_HOST_DEVICE int choose_split_steps(float all_steps, int blocks, int slots, Sum sum) {
  if (slots == 0) return kNeverSplit;
  constexpr int kLeastSteps = 4;
  const int share = static_cast<int>(lesser<float>(all_steps / blocks, kNeverSplit / 2)) + 1;

  // One round of nearly equal work is best, if there is one.
  for (int steps = greater(share, kLeastSteps); steps <= share + share / 4 + kLeastSteps;
       steps += share / 8 + 1) {
    const float tiles =
        sum([&](const Demand& each) { return 1.f * each.tiles * each.splits(steps); });
    if (tiles <= lesser(blocks, slots)) return steps;
    if (tiles > 2 * blocks) break;
  }
  // Otherwise the blocks end within the shortest tiles of each other, so those should be short.
  for (int steps = greater(share / 3, kLeastSteps);; steps *= 2) {
    const float needed = sum([&](const Demand& each) {
      return each.splits(steps) > 1 ? 1.f * each.tiles * each.splits(steps) : 0.f;
    });
    if (needed <= slots) return steps;
  }
}

// Memory serves all blocks alike, so with all at work each is slow. If a narrow tile that cannot be
// split would outlast the rest, no more blocks work than it takes to keep the memory busy.
SDPA_HOST_DEVICE int choose_narrow_blocks(int blocks, float steps, int most_steps) {
  const float busy = steps / greater(most_steps, 1);
  return busy < 0.75f * blocks ? greater(static_cast<int>(busy), blocks / 2 + 1) : blocks;
}

// Beside wide work, these many blocks start on the narrow. They leave some of it, whose short tiles
// then fill the gaps at the end.
SDPA_HOST_DEVICE int choose_narrow_starters(int blocks, float steps, float narrow_steps) {
  return static_cast<int>(0.6f * blocks * narrow_steps / steps);
}

struct alignas(16) ListedSequence {
  int end;  // Of its work indices, which follow those of the sequence before.
  int batch;
  int splits;
  int first_slot;
};

// One split of a tile. The results of a tile's splits fill neighbouring slots, as (rows, splits).
struct ListedTile {
  int batch;
  int head;  // The first that it packs.
  int first_query;
  int split;
  int splits;
  int first_slot;

  // `index` counts from the sequence's first. Under causality the last tile is longest, and leads.
  SDPA_HOST_DEVICE static ListedTile of(const ListedSequence& listed, int query_length,
                                        const Packing& packing, uint32_t index) {
    const uint32_t tiles = packing.tiles(query_length);
    const uint32_t splits = listed.splits;
    const uint32_t outer = index / packing.inner_packs;
    const int pack =
        outer / splits / tiles * packing.inner_packs.value() + index % packing.inner_packs;
    const int tile = tiles - 1 - outer / splits % tiles;
    return {listed.batch,
            pack * packing.heads.value(),
            tile * packing.queries.value(),
            static_cast<int>(outer % splits),
            listed.splits,
            listed.first_slot + (tile * packing.packs + pack) * listed.splits};
  }

  SDPA_HOST_DEVICE int64_t result_index(const Packing& packing, int row) const {
    return int64_t{first_slot} * packing.rows() + row * splits + split;
  }
};

struct WorkCounts {
  static constexpr int kWide = 0;
  static constexpr int kNarrow = 1;

  uint32_t next[2];  // The work index that each list hands out next,
  uint32_t end[2];   // and the one past its last.
  uint32_t used_slots;
  int narrow_blocks;  // That start on narrow work. Where there is no other, only they take any.
};

struct WorkList {
  Packing packing;
  int blocks;
  int slots;  // 0 if no keys may be split.

  // Where the host knows that all sequences are alike, this is the first. Nothing is then listed,
  // and blocks take work tiles in strides.
  ListedSequence even;
  SDPA_HOST_DEVICE bool is_even() const { return even.end > 0; }

  WorkCounts* counts;
  ListedSequence* sequences;  // The wide ones, and then the narrow.
  ListedTile* slot_tiles;     // What each used slot holds.
  SplitResults results;       // Its count is unused.
};

}  // namespace sdpa_ext
