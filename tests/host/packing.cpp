#include "plan/packing.h"

#include <random>
#include <set>
#include <vector>

#include "check.h"

using namespace sdpa_ext;

namespace {

constexpr int kBlocks = 132;

Problem call_of(int batch, int heads, int kv_heads, int queries, int keys) {
  Problem problem;
  problem.dtype = DType::BFloat16;
  problem.batch = batch;
  problem.heads = heads;
  problem.kv_heads = kv_heads;
  problem.query_length = queries;
  problem.key_length = keys;
  problem.head_dim = problem.value_dim = problem.query.head_stride = 128;
  return problem;
}

// Of sequences with one query and these many steps each.
int split_steps_of(const std::vector<int>& steps, int packs, int slots) {
  const auto sum = [&](auto term) {
    float total = 0.f;
    for (const int each : steps) total += packs * term(Demand{1, each, 1.f * each});
    return total;
  };
  return choose_split_steps(sum([](Demand each) { return each.steps; }), kBlocks, slots, sum);
}

}  // namespace

TEST(a_step_packs_every_head_that_fits) {
  CHECK(plan_packing(call_of(4, 32, 8, 1, 999), 128, 128).heads.value() == 4);
  CHECK(plan_packing(call_of(4, 71, 1, 1, 999), 128, 128).heads.value() == 71);
  CHECK(plan_packing(call_of(4, 128, 1, 1, 999), 64, 32).heads.value() == 64);
}

TEST(a_prefill_packs_no_group_that_wastes_much_of_a_tile) {
  CHECK(plan_packing(call_of(4, 28, 4, 4096, 4096), 128, 128).heads.value() == 7);
  CHECK(plan_packing(call_of(4, 71, 1, 4096, 4096), 128, 128).heads.value() == 1);
}

TEST(a_sequence_lists_each_split_of_each_tile_once_and_in_a_slot_of_its_own) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 300; ++trial) {
    const int kv_heads = 1 + random() % 20, queries = 1 + random() % 400;
    const Problem problem = call_of(1, kv_heads * (1 + random() % 9), kv_heads, queries, 999);
    const Packing packing = plan_packing(problem, 128, 128);
    const ListedSequence listed{0, 0, static_cast<int>(1 + random() % 4), 5};
    const int count = packing.tiles(queries) * packing.packs * listed.splits;
    std::set<std::tuple<int, int, int>> tiles;
    std::set<int> slots;
    for (int index = 0; index < count; ++index) {
      const ListedTile tile = ListedTile::of(listed, queries, packing, index);
      CHECK(tile.head + packing.heads.value() <= problem.heads, trial);
      CHECK(tile.first_query >= 0 && tile.first_query < queries, trial);
      tiles.insert({tile.head, tile.first_query, tile.split});
      slots.insert(tile.first_slot + tile.split);
    }
    CHECK(std::ssize(tiles) == count && std::ssize(slots) == count, trial);
    CHECK(*slots.begin() == 5 && *slots.rbegin() == 4 + count, trial);
  }
}

TEST(a_long_sequence_spreads_over_the_gpu_and_even_ones_stay_whole) {
  const int splits = ceil_div(512, split_steps_of({512}, 8, 1000));
  CHECK(8 * splits > kBlocks * 3 / 4 && 8 * splits <= kBlocks, splits);
  CHECK(split_steps_of(std::vector(16, 47), 8, 1000) >= 47);
  CHECK(split_steps_of(std::vector(64, 32), 8, 1000) >= 32);
  std::vector skewed(63, 25);
  skewed.push_back(256);
  CHECK(split_steps_of(skewed, 8, 1000) < 64);
}

TEST(splits_never_outnumber_the_slots) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<int> steps(1 + random() % 100);
    for (int& each : steps) each = 1 + random() % (2 << random() % 14);
    const int packs = 1 + random() % 32, slots = kBlocks + random() % 900;
    const int most = split_steps_of(steps, packs, slots);
    int used = 0;
    for (const int each : steps) used += each > most ? packs * ceil_div(each, most) : 0;
    CHECK(used <= slots, trial);
  }
}

TEST(no_workspace_is_taken_where_no_keys_can_be_split) {
  const auto slots_of = [](const Problem& problem, bool batch_invariant = false) {
    return plan_work_list(problem, plan_packing(problem, 128, 128), kBlocks, batch_invariant).slots;
  };
  CHECK(slots_of(call_of(1, 32, 8, 1, 65536)) > 0);
  CHECK(slots_of(call_of(1, 32, 8, 1, 65536), true) == 0);
  CHECK(slots_of(call_of(16, 32, 8, 1, 4096)) == 0);
  CHECK(slots_of(call_of(2, 32, 8, 4096, 4096)) == 0);
}

TEST(fewer_blocks_start_on_narrow_work_than_its_share) {
  CHECK(choose_narrow_starters(kBlocks, 1000.f, 0.f) == 0);
  for (const float share : {0.1f, 0.5f, 0.99f}) {
    const int starters = choose_narrow_starters(kBlocks, 1000.f, 1000.f * share);
    CHECK(starters > share * kBlocks / 2 && starters < share * kBlocks, share, starters);
  }
}
