// The built-in rule for which scores are seen.
#pragma once

#include "device/score/interface.cuh"

namespace sdpa_ext::score {

// Causality, windows, key lengths and ragged batches: hides what lies outside the sequence's band,
// and columns or keys past its ends. A mask that comes as bits joins in at no further cost.
class Band {
 public:
  template <class Scores, class Site>
  SDPA_DEVICE static void hide(Scores& scores, const Site& site, float hidden) {
    if (!site.on_edge) [[likely]]
      return;
    Slots<Scores::kSlots> unmasked[Scores::kRows];
#pragma unroll
    for (auto& slots : unmasked) slots = ~Slots<Scores::kSlots>{};
    site.mask.template clear_hidden<4 * Scores::kSlots>(site, unmasked);
#pragma unroll
    for (int row = 0; row < Scores::kRows; ++row) {
      const Interval seen = columns_seen(site, row);
      const int first = Site::kTransposed ? site.query(row, 0) : site.key(row, 0);
      const auto visible = slots_before<Scores::kSlots>(seen.end - first) &
                           ~slots_before<Scores::kSlots>(seen.begin - first) & unmasked[row];
#pragma unroll
      for (int slot = 0; slot < Scores::kSlots; ++slot) {
        const auto word = static_cast<uint32_t>(visible >> (slot / 32 * 32));
        if (!(word & (1u << slot % 32))) scores(row, slot) = hidden;
      }
    }
  }

 private:
  template <int kSlots>
  using Slots = Conditional<(kSlots <= 32), uint32_t, uint64_t>;  // A bit for each.

  template <class Site>
  SDPA_DEVICE static Interval columns_seen(const Site& site, int row) {
    const Sequence& sequence = site.sequence;
    if constexpr (Site::kTransposed) {
      const int key = site.key(row, 0);
      const int end = lesser(key - sequence.lowest + 1, sequence.query_length);
      return {key - sequence.highest, key < sequence.key_length ? end : 0};
    } else {
      const int query = site.query(row, 0);
      return {query + sequence.lowest, lesser(query + sequence.highest + 1, sequence.key_length)};
    }
  }

  // A bit for each of the lane's slots that lies less than `columns` from its first.
  template <int kSlots>
  SDPA_DEVICE static auto slots_before(int columns) {
    using Bits = Conditional<(kSlots < 32), uint32_t, uint64_t>;
    static_assert(kSlots < 64);
    columns = clamp(columns, 0, 4 * kSlots);
    return (Bits{1} << (columns / 8 * 2 + lesser(columns % 8, 2))) - 1;
  }
};

}  // namespace sdpa_ext::score
