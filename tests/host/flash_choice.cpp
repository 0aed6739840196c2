#include "plan/flash_choice.h"

#include <random>

#include "check.h"
#include "plan/flash_tiles.h"

using namespace sdpa_ext;
using namespace sdpa_ext::flash;

namespace {

constexpr Hardware kHopper{90, 132, 227 << 10, 50 << 20};
alignas(16) char entries[16];

Problem problem_of(int batch, int heads, int queries, int keys, int dim, bool causal = false) {
  Problem problem;
  problem.dtype = DType::BFloat16;
  problem.batch = batch;
  problem.heads = problem.kv_heads = heads;
  problem.query_length = queries;
  problem.key_length = keys;
  problem.head_dim = problem.value_dim = dim;
  if (causal) problem.window.right = 0;
  return problem;
}

Problem with_bias(Problem problem, bool is_shared) {
  const int64_t scores = int64_t{problem.query_length} * problem.key_length;
  problem.mask = {entries, problem.dtype,      is_shared ? 0 : problem.heads * scores,
                  scores,  problem.key_length, 1};
  return problem;
}

const FlashTile& forward(const Problem& problem, AllowedRows rows = {}) {
  return *choose_forward(kForwardTiles, problem, variant_for(problem), kHopper, rows).row;
}

const FlashTile& backward(const Problem& problem, bool avoids_accumulator = false,
                          MaskGradientRoute route = MaskGradientRoute::None) {
  return *choose_backward(kBackwardTiles, problem, backward_variant_for(problem, route), route,
                          avoids_accumulator, kHopper)
              .row;
}

}  // namespace

TEST(long_calls_run_their_usual_rows) {
  for (const int dim : {40, 64, 72, 128, 256}) {
    for (const int length : {3000, 8192, 1 << 20}) {
      for (const bool causal : {false, true}) {
        const Problem problem = problem_of(4, 16, length, length, dim, causal);
        CHECK(!forward(problem).key.is_alternative(), dim, length, causal);
        CHECK(!backward(problem).key.is_alternative(), dim, length, causal);
      }
    }
  }
}

TEST(tiles_of_128_queries_run_where_those_of_192_waste_more) {
  CHECK(forward(problem_of(16, 32, 1024, 1024, 64)).queries == 192);
  CHECK(forward(problem_of(16, 32, 1024, 1024, 64, /*causal=*/true)).queries == 128);
  CHECK(forward(problem_of(16, 32, 2048, 2048, 64, /*causal=*/true)).queries == 192);
}

TEST(a_bias_that_nothing_shares_gets_a_third_buffer) {
  const Problem problem = problem_of(4, 16, 2048, 2048, 64);
  CHECK(forward(with_bias(problem, /*is_shared=*/false)).mask_stages == 3);
  CHECK(forward(with_bias(problem, /*is_shared=*/true)).queries == 192);
}

TEST(short_sequences_get_tiles_of_their_size) {
  const Problem windows = problem_of(2048, 4, 49, 49, 64);
  CHECK(forward(windows).keys == 64 && backward(windows).keys == 64);
  CHECK(forward(windows, {.alternatives = false}).keys == 128);
  CHECK(forward(problem_of(32, 6, 16384, 3, 40)).keys == 32);
  CHECK(backward(problem_of(64, 8, 16, 2048, 192)).queries == 16);
}

TEST(few_queries_on_many_keys_get_a_backward_that_loads_ahead) {
  for (const int dim : {96, 128, 256}) {
    CHECK(backward(problem_of(32, 8, 16, 2048, dim)).loads_ahead, dim);
  }
}

TEST(one_kv_head_of_a_large_group_gets_tiles_of_128_keys) {
  Problem causal = problem_of(1, 13, 1580, 1580, 128, /*causal=*/true);
  Problem full = problem_of(1, 8, 2048, 2048, 128);
  causal.kv_heads = full.kv_heads = 1;
  CHECK(backward(causal).splits_dq && backward(causal).keys == 128);
  CHECK(backward(full).key.traits == kLong);
}

TEST(a_misaligned_bias_larger_than_the_inputs_is_copied_if_it_is_small_and_shared) {
  const auto is_copied = [](int batch, int length, bool is_shared) {
    const Problem problem = with_bias(problem_of(batch, 6, length, length, 32), is_shared);
    return variant_for(problem) == VariantName::Bias;
  };
  CHECK(is_copied(2, 1001, true));
  CHECK(!is_copied(2, 1001, false) && !is_copied(1, 1001, true));
  CHECK(!is_copied(2, 4001, true) && !is_copied(2, 201, true));
}

TEST(a_forced_row_runs_if_the_table_has_it) {
  const Problem problem = problem_of(1, 1, 1, 1, 8);
  CHECK(&forward(problem, {.forced = 7}) == &kForwardTiles[7]);
  bool refused = false;
  try {
    forward(problem, {.forced = kForwardTiles.size()});
  } catch (const std::out_of_range&) {
    refused = true;
  }
  CHECK(refused);
}

TEST(a_chosen_row_serves_its_call) {
  std::mt19937 random(0);
  const auto size = [&](int bits) {
    return 1 + static_cast<int>(random() >> (31 - random() % bits));
  };
  for (int trial = 0; trial < 20000; ++trial) {
    Problem problem =
        problem_of(size(12), size(5), size(16), size(16), 8 + 8 * (random() % 32), trial % 2);
    if (trial % 3 == 0) problem.heads *= size(3);
    if (trial % 5 == 0) problem.value_dim = 8 + 8 * (random() % 32);
    if (trial % 7 == 0) problem.window = {size(10), size(4) - 2, trial % 4 == 0};
    if (trial % 11 == 0) problem.dropout.probability = 0.1f;
    if (random() % 2) problem = with_bias(problem, random() % 2);
    const auto route = mask_gradient_route(problem, problem.mask);
    const FlashTile &first = forward(problem), &second = backward(problem, random() % 2, route);
    CHECK(serves(first, problem) && serves(second, problem), trial);
    CHECK(first.key.variant == variant_for(problem), trial);
    CHECK(second.key.variant == backward_variant_for(problem, route), trial);
    CHECK(route != MaskGradientRoute::Rows || !second.splits_dq, trial);
    CHECK(std::isfinite(estimate_forward(first, problem, kHopper) +
                        estimate_backward(second, problem, kHopper)),
          trial);
  }
}
