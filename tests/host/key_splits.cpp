#include "plan/key_splits.h"

#include "check.h"

using namespace sdpa_ext;

namespace {

constexpr int kBlocks = 132;

Problem problem_of(int heads, int queries, int keys) {
  Problem problem;
  problem.batch = 1;
  problem.heads = problem.kv_heads = heads;
  problem.query_length = queries;
  problem.key_length = keys;
  problem.head_dim = problem.value_dim = 64;
  return problem;
}

int splits_of(const Problem& problem, bool merges_anyway = false) {
  return choose_key_splits(problem, 128, 128, kBlocks, merges_anyway);
}

}  // namespace

TEST(few_queries_with_many_keys_fill_the_chip) {
  CHECK(splits_of(problem_of(8, 128, 8192)) == 16);
  CHECK(splits_of(problem_of(1, 100, kMaxLength)) == kBlocks);
}

TEST(keys_stay_whole_where_a_merge_would_not_pay) {
  CHECK(splits_of(problem_of(8, 128, 256)) == 1);
  CHECK(splits_of(problem_of(8, 128, 256), true) == 2);
  CHECK(splits_of(problem_of(67, 128, 8192)) == 1);
}

TEST(only_keys_that_are_seen_count) {
  Problem problem = problem_of(2, 128, 65536);
  problem.window.right = 0;
  CHECK(splits_of(problem) == 1);
  problem.window.lower_right = true;
  CHECK(splits_of(problem) > 1);
  problem.window.left = 100;
  CHECK(splits_of(problem) == 1);
}

// The kernel writes a split's result only for a block's last work tile.
TEST(split_blocks_have_one_ticket_each) {
  for (int heads : {1, 3, 32, 66, 67, 500}) {
    for (int queries : {1, 128, 129, 5000}) {
      for (bool merges_anyway : {false, true}) {
        const int splits = splits_of(problem_of(heads, queries, 100000), merges_anyway);
        CHECK(splits == 1 || splits * heads * ceil_div(queries, 128) <= kBlocks, heads, queries);
      }
    }
  }
}

TEST(shares_hold_each_tile_once) {
  for (int size : {0, 1, 7, 64, 65, 1 << 24}) {
    for (int count : {1, 2, 3, 64, kBlocks}) {
      int next = 5;
      for (int index = 0; index < count; ++index) {
        const Interval share = split_of({5, 5 + size}, index, Divisor(count));
        if (share.empty()) continue;
        CHECK(share.begin == next && share.size() <= ceil_div(size, count), size, count, index);
        next = share.end;
      }
      CHECK(next == 5 + size, size, count);
    }
  }
}
