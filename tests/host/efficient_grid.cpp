#include <random>
#include <set>
#include <tuple>

#include "check.h"
#include "plan/efficient_plan.h"

using namespace sdpa_ext;
using namespace sdpa_ext::efficient;

TEST(every_tile_has_one_block) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 500; ++trial) {
    const Config& config = kTiles[random() % std::size(kTiles)];
    Problem problem;
    problem.batch = 1 + random() % 5;
    problem.kv_heads = 1 + random() % 5;
    problem.heads = problem.kv_heads * (1 + random() % 3);
    problem.query_length = 1 + random() % 900;
    problem.key_length = 1 + random() % 900;
    problem.head_dim = problem.value_dim = config.dim;
    problem.window.right = trial % 2 - 1;
    const Grid grid = plan_grid(problem, config, {90, 132, 227 << 10, 1 << (18 + trial % 7)});

    const int heads = config.transposed() ? problem.kv_heads : problem.heads;
    const int length = config.transposed() ? problem.key_length : problem.query_length;
    std::set<std::tuple<int, int, int>> tiles;
    for (unsigned block = 0; block < grid.blocks(); ++block) {
      const Work work = grid.work(problem, block);
      CHECK(work.batch < problem.batch && work.head < heads, trial, block);
      CHECK(work.first_row < length && work.first_row % config.rows == 0, trial, block);
      CHECK(tiles.emplace(work.batch, work.head, work.first_row).second, trial, block);
    }
    CHECK(std::ssize(tiles) == problem.batch * heads * ceil_div(length, config.rows), trial);
  }
}

TEST(too_many_tiles_are_refused) {
  bool refused = false;
  try {
    plain_grid(1 << 16, 1 << 14, 1000, 64);
  } catch (const std::runtime_error&) {
    refused = true;
  }
  CHECK(refused);
}

// So that limiting shared memory to 99 KB, or not at all, tests every usual row.
TEST(every_row_is_chosen_on_the_largest_or_the_smallest_gpu) {
  for (const Config& row : kTiles) {
    bool chosen = false;
    for (const int shared_memory : {kLeastSharedMemory, 227 << 10}) {
      chosen |= find_tile(row.pass, row.element_bytes, row.dim, shared_memory) == &row - kTiles;
    }
    CHECK(chosen != row.is_alternative, &row - kTiles);
  }
}

TEST(an_alternative_for_dq_has_a_partner) {
  for (const Config& row : kTiles) {
    const bool needs_one = row.is_alternative && row.pass == Pass::QueryGradient;
    CHECK(!needs_one || partner_of(row, 227 << 10) >= 0, &row - kTiles);
  }
}

TEST(a_pass_is_split_only_to_fill_the_chip_with_enough_work) {
  const Hardware hopper{90, 132, 227 << 10, 50 << 20};
  const auto splits = [&](Pass pass, int heads, int queries, int keys) {
    Problem problem;
    problem.batch = problem.kv_heads = 1;
    problem.heads = heads;
    problem.query_length = queries;
    problem.key_length = keys;
    problem.head_dim = problem.value_dim = 128;
    const Config& config = kTiles[find_tile(pass, 2, 128, hopper.shared_memory)];
    const Grid grid = plan_grid(problem, config, hopper);
    const int count = count_splits(problem, config, hopper);
    CHECK(count == 1 || count * grid.blocks() <= 132, count, grid.blocks());
    return count;
  };
  for (const Pass pass : {Pass::Forward, Pass::QueryGradient, Pass::KeyValueGradient}) {
    CHECK(splits(pass, 4, 330, 900) > 1);
    CHECK(splits(pass, 1, 64, 64) == 1);
    CHECK(splits(pass, 8, 16384, 16384) == 1);
  }
}

TEST(a_wide_mask_gradient_is_summed_in_any_order_only_where_that_spares_a_pass) {
  const auto sum_of = [](int batch, int length, DType dtype, bool ordered, int dim = 192) {
    const Problem problem{dtype, batch, 16, 16, length, length, dim, dim};
    const ScoreTensor gradient{nullptr, dtype, 0, int64_t{length} * length, length, 1};
    const int row = find_tile(Pass::QueryGradient, size_of(dtype), dim, 227 << 10);
    return choose_mask_sum(problem, gradient, kTiles[row], ordered);
  };
  for (const bool ordered : {false, true}) {
    CHECK(sum_of(1, 4096, DType::Float32, ordered) == MaskSum::InPlace);
    CHECK(sum_of(2, 512, DType::Float32, ordered) == MaskSum::OfCopies);
    CHECK(sum_of(2, 4096, DType::BFloat16, ordered, 512) == MaskSum::OwnPass);
    CHECK(sum_of(1, 4096, DType::Float32, ordered, 128) == MaskSum::OwnPass);
  }
  CHECK(sum_of(2, 4096, DType::Float32, false) == MaskSum::InPlace);
  CHECK(sum_of(2, 4096, DType::Float32, true) == MaskSum::OwnPass);
}

TEST(scores_are_stored_only_if_they_are_small_and_the_passes_fill_the_chip) {
  const auto stores = [](int batch, int length, bool causal = false) {
    Problem problem{DType::Float32, batch, 8, 8, length, length, 512, 512};
    if (causal) problem.window.right = 0;
    const auto row = [](Pass pass) { return kTiles[find_tile(pass, 4, 512, 227 << 10)]; };
    return repays_stored_scores(problem, row(Pass::QueryGradient), row(Pass::KeyValueGradient),
                                {90, 132, 227 << 10, 50 << 20});
  };
  CHECK(stores(16, 128) && stores(1, 1536));
  CHECK(!stores(1, 128) && !stores(1, 1537));
  CHECK(stores(16, 384, /*causal=*/true) && !stores(16, 385, /*causal=*/true));
}
