#include "plan/tuning.h"

#include <algorithm>
#include <vector>

#include "check.h"
#include "plan/dq_strategy.h"

using namespace sdpa_ext;

namespace {

struct Row {
  TuningKey key;
  int keys;
  std::string name;
  bool splits_dq = false;
  int dq_most_keys = 0;
};

Row row(std::string name, int head_dim, int value_dim, int traits = 0, int keys = 128) {
  return {{DType::BFloat16, head_dim, value_dim, VariantName::Plain, static_cast<uint16_t>(traits)},
          keys,
          name};
}

Problem problem_of(int queries, int keys, int head_dim = 64, int value_dim = 64) {
  Problem problem;
  problem.dtype = DType::BFloat16;
  problem.batch = problem.heads = problem.kv_heads = 1;
  problem.query_length = queries;
  problem.key_length = keys;
  problem.head_dim = head_dim;
  problem.value_dim = value_dim;
  return problem;
}

// The same in any order of the table, so that tables can be merged.
std::string chosen(std::vector<Row> rows, const Problem& problem,
                   VariantName variant = VariantName::Plain, Situation situation = {}) {
  const auto find = [&] {
    const Row* found = find_row(rows, problem, variant, situation);
    return found == nullptr ? "none" : found->name;
  };
  const std::string name = find();
  std::reverse(rows.begin(), rows.end());
  CHECK(find() == name, name);
  return name;
}

}  // namespace

TEST(the_narrowest_row_that_fits_serves) {
  const std::vector rows = {row("256", 256, 256), row("64", 64, 64), row("192/128", 192, 128),
                            row("128", 128, 128)};
  CHECK(chosen(rows, problem_of(4096, 4096, 40, 40)) == "64");
  CHECK(chosen(rows, problem_of(4096, 4096, 64, 72)) == "128");
  CHECK(chosen(rows, problem_of(4096, 4096, 192, 128)) == "192/128");
  CHECK(chosen(rows, problem_of(4096, 4096, 128, 192)) == "256");
  CHECK(chosen(rows, problem_of(4096, 4096, 264, 64)) == "none");
}

TEST(rows_of_equal_width_have_an_order) {
  const std::vector rows = {row("192/128", 192, 128), row("160", 160, 160)};
  CHECK(chosen(rows, problem_of(4096, 4096, 160, 128)) == "160");
}

TEST(dtype_and_variant_must_match) {
  const std::vector rows = {row("plain", 64, 64)};
  Problem problem = problem_of(4096, 4096);
  CHECK(chosen(rows, problem, VariantName::Bias) == "none");
  problem.dtype = DType::Float16;
  CHECK(chosen(rows, problem) == "none");
}

TEST(the_most_specific_row_serves) {
  const std::vector rows = {row("any", 64, 64),
                            row("short", 64, 64, kShort),
                            row("causal", 64, 64, kCausal),
                            row("few", 64, 64, kFewKeys, 80),
                            row("tiny", 64, 64, kTiny),
                            row("latents", 64, 64, kFewQueries)};
  CHECK(chosen(rows, problem_of(128, 8192)) == "latents");
  CHECK(chosen(rows, problem_of(128, 128)) == "short");
  CHECK(chosen(rows, problem_of(8192, 8192)) == "any");
  CHECK(chosen(rows, problem_of(512, 512)) == "short");
  CHECK(chosen(rows, problem_of(8192, 80)) == "few");
  CHECK(chosen(rows, problem_of(8192, 81)) == "any");
  CHECK(chosen(rows, problem_of(49, 49)) == "tiny");
  Problem causal = problem_of(512, 512);
  causal.window.right = 0;
  CHECK(chosen(rows, causal) == "causal");
}

TEST(a_long_call_has_many_queries_that_see_many_keys) {
  const std::vector rows = {row("any", 64, 64), row("long", 64, 64, kLong)};
  Problem problem = problem_of(2049, 4096);
  CHECK(chosen(rows, problem) == "long");
  CHECK(chosen(rows, problem_of(2048, 4096)) == "any");
  CHECK(chosen(rows, problem_of(8192, 4095)) == "any");
  problem.window.right = 0;
  CHECK(chosen(rows, problem) == "any");
}

TEST(a_row_needs_all_of_its_traits) {
  const std::vector rows = {row("any", 64, 64), row("both", 64, 64, kShort | kCausal)};
  Problem problem = problem_of(512, 512);
  CHECK(chosen(rows, problem) == "any");
  problem.window.right = 0;
  CHECK(chosen(rows, problem) == "both");
}

TEST(lengths_that_suit_tiles_of_128_get_them) {
  const std::vector rows = {row("any", 64, 64), row("128", 64, 64, kFits128)};
  const auto forward = [&](int batch_heads, int length) {
    Problem problem = problem_of(length, length);
    problem.batch = batch_heads;
    return chosen(rows, problem, VariantName::Plain, forward_situation(problem, {90, 132}));
  };
  for (int length : {128, 197, 256, 577}) CHECK(forward(5000, length) == "128", length);
  for (int length : {192, 333, 512, 1024}) CHECK(forward(5000, length) == "any", length);
  CHECK(forward(48, 512) == "128");  // Two rounds of either tile.
}

TEST(rows_for_small_and_tiny_problems_outweigh_width) {
  const std::vector rows = {row("48", 48, 48), row("small", 64, 64, kSmall),
                            row("tiny", 64, 64, kTiny)};
  CHECK(chosen(rows, problem_of(512, 512, 32, 32)) == "48");
  CHECK(chosen(rows, problem_of(512, 512, 32, 32), VariantName::Plain, {.small = true}) == "small");
  CHECK(chosen(rows, problem_of(49, 49, 32, 32), VariantName::Plain, {.small = true}) == "tiny");
}

TEST(a_backward_is_small_by_its_steps_too) {
  const auto small = [](int kv_heads, int group, int length) {
    Problem problem = problem_of(length, length);
    problem.kv_heads = kv_heads;
    problem.heads = kv_heads * group;
    return backward_situation(problem, {90, 132}).small;
  };
  CHECK(small(4, 1, 2048) && small(132, 1, 64) && small(8, 4, 300));
  CHECK(!small(5, 1, 2048) && !small(133, 1, 64));
  CHECK(!small(4, 2, 2048) && !small(2, 12, 2048) && !small(4, 11, 1396));
}

TEST(few_keys_get_tiny_tiles) {
  const Hardware hopper{90, 132};
  for (const int dim : {64, 128, 192, 256}) {
    const Problem few = problem_of(4096, 64, dim, dim), more = problem_of(4096, 65, dim, dim);
    CHECK(forward_situation(few, hopper).tiny && !forward_situation(more, hopper).tiny, dim);
    CHECK(backward_situation(few, hopper).tiny == (dim == 64 || dim == 192), dim);
    CHECK(!backward_situation(more, hopper).tiny, dim);
  }
  CHECK(backward_situation(problem_of(512, 512, 32, 32), hopper).tiny);
  CHECK(!backward_situation(problem_of(513, 512, 32, 32), hopper).tiny);
}

TEST(keys_that_fit_one_usual_tile_are_not_cut_in_two) {
  CHECK(!backward_situation(problem_of(128, 128), {90, 132}).small);
  CHECK(backward_situation(problem_of(129, 129), {90, 132}).small);
}

TEST(width_outweighs_other_traits) {
  const std::vector rows = {row("64", 64, 64), row("short 128", 128, 128, kShort)};
  CHECK(chosen(rows, problem_of(512, 512)) == "64");
}

TEST(dq_has_a_pass_where_many_queries_see_few_keys) {
  std::vector rows = {row("any", 64, 64), row("pass", 64, 64)};
  rows[1].splits_dq = true;
  rows[1].dq_most_keys = 700;
  const auto backward = [&](int batch, int queries, int keys, Window window = {}) {
    Problem problem = problem_of(queries, keys);
    problem.batch = batch;
    problem.heads = problem.kv_heads = 8;
    problem.window = window;
    const Situation situation = backward_situation(problem, {90, 132});
    return find_backward_row(rows, problem, VariantName::Plain, situation,
                             keys_against_a_pass(problem))
        ->name;
  };
  CHECK(backward(64, 700, 700) == "pass");
  CHECK(backward(64, 701, 701) == "any");
  CHECK(backward(64, 900, 900, {.right = 0}) == "pass");
  CHECK(backward(64, 1000, 1000, {.right = 0}) == "any");
  CHECK(backward(1, kMaxLength, kMaxLength, {.left = 400, .right = 0}) == "pass");
  CHECK(backward(64, 4096, 128) == "any");  // There is no accumulator.
  CHECK(backward(512, 32, 512) == "any");   // The keys outweigh the accumulator.
}

TEST(a_pass_for_dq_is_not_worth_a_wider_row) {
  std::vector rows = {row("64", 64, 64), row("pass", 128, 128)};
  rows[1].splits_dq = true;
  rows[1].dq_most_keys = 700;
  CHECK(find_backward_row(rows, problem_of(512, 512), VariantName::Plain, {}, 512)->name == "64");
}

TEST(dq_is_stored_only_if_one_tile_of_keys_visits_every_query) {
  Problem problem = problem_of(512, 128);
  CHECK(dq_strategy(problem, 128, false, false) == DqStrategy::Store);
  CHECK(dq_strategy(problem, 64, false, false) == DqStrategy::Accumulate);
  CHECK(dq_strategy(problem, 128, false, true) == DqStrategy::Accumulate);
  CHECK(dq_strategy(problem, 64, true, false) == DqStrategy::OwnPass);
  problem.window.left = 5;
  CHECK(dq_strategy(problem, 128, false, false) == DqStrategy::Accumulate);
}
