#include "core/mask_summary.h"

#include <random>
#include <vector>

#include "check.h"

using namespace sdpa_ext;

namespace {

constexpr int kCell = MaskSummary::kCell;

MaskSummary summary_of(const uint8_t* cells, int64_t batch, int64_t head, int64_t query) {
  MaskSummary summary;
  summary.cells = cells;
  summary.batch_stride = batch;
  summary.head_stride = head;
  summary.query_stride = query;
  return summary;
}

}  // namespace

TEST(an_unscanned_mask_is_mixed) { CHECK(MaskSummary{}.coverage(3, 2, {0, 1}, {0, 1}) == kMixed); }

TEST(coverage_is_the_union_over_every_score) {
  constexpr int kBatch = 2, kHeads = 3, kRows = 4, kColumns = 5;
  std::mt19937 random(0);
  const auto interval = [&](int cells) {
    const int begin = random() % (cells * kCell);
    return Interval{begin, lesser<int>(begin + 1 + random() % 130, cells * kCell)};
  };
  for (int trial = 0; trial < 2000; ++trial) {
    // Mostly of one kind, or nearly every region would be mixed.
    std::vector<uint8_t> cells(kBatch * kHeads * kRows * kColumns, trial % 3);
    for (uint8_t& cell : cells) cell = random() % 6 == 0 ? random() % 4 : cell;
    const MaskSummary summary =
        summary_of(cells.data(), kHeads * kRows * kColumns, kRows * kColumns, kColumns);
    const int batch = random() % kBatch, head = random() % kHeads;
    const Interval queries = interval(kRows), keys = interval(kColumns);
    bool hides = false, shows = false;
    for (int query = queries.begin; query < queries.end; ++query) {
      for (int key = keys.begin; key < keys.end; ++key) {
        const int row = (batch * kHeads + head) * kRows + query / kCell;
        hides |= cells[row * kColumns + key / kCell] & kHidden;
        shows |= cells[row * kColumns + key / kCell] & kClear;
      }
    }
    const Coverage expected = !shows ? kHidden : hides ? kMixed : kClear;
    CHECK(summary.coverage(batch, head, queries, keys) == expected, trial);
  }
}

TEST(strides_of_zero_broadcast) {
  const uint8_t cells[] = {kClear, kHidden};
  const MaskSummary summary = summary_of(cells, 0, 0, 0);
  CHECK(summary.coverage(9, 9, {640, 900}, {0, kCell}) == kClear);
  CHECK(summary.coverage(9, 9, {640, 900}, {kCell, 2 * kCell}) == kHidden);
  CHECK(summary.coverage(9, 9, {640, 900}, {kCell - 1, kCell + 1}) == kMixed);
}
