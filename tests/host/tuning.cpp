#include "plan/tuning.h"

#include <algorithm>
#include <vector>

#include "check.h"
#include "plan/dq_strategy.h"

using namespace sdpa_ext;

namespace {

struct Row : FlashTile {
  std::string name;
};

Row row(std::string name, int head_dim, int value_dim, int traits = 0) {
  const TuningKey key{DType::BFloat16, head_dim, value_dim, VariantName::Plain,
                      static_cast<uint16_t>(traits)};
  return {{.key = key, .queries = 128, .keys = 128}, name};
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
                   VariantName variant = VariantName::Plain) {
  const auto find = [&] {
    const Row* found = find_row(rows, problem, variant);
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
  const std::vector rows = {row("any", 64, 64), row("short", 64, 64, kShort),
                            row("causal", 64, 64, kCausal)};
  CHECK(chosen(rows, problem_of(8192, 8192)) == "any");
  CHECK(chosen(rows, problem_of(512, 512)) == "short");
  Problem causal = problem_of(512, 512);
  causal.window.right = 0;
  CHECK(chosen(rows, causal) == "causal");
}

TEST(an_alternative_is_never_the_usual_row) {
  for (const int trait : {kFits128, kFewKeys, kFewQueries, kSmall, kTiny}) {
    const std::vector rows = {row("any", 128, 128), row("other", 64, 64, trait | kShort)};
    CHECK(chosen(rows, problem_of(49, 49)) == "any", trait);
  }
}

TEST(a_row_for_few_keys_holds_them_all) {
  const Row few = row("few", 64, 64, kFewKeys);
  CHECK(serves(few, problem_of(8192, 128)) && !serves(few, problem_of(8192, 129)));
}

TEST(a_long_call_has_many_queries_that_see_many_keys_or_one_round_of_them) {
  const std::vector rows = {row("any", 64, 64), row("long", 64, 64, kLong)};
  const auto is_chosen = [&](int batch, int queries, int keys, bool causal = false) {
    Problem problem = problem_of(queries, keys);
    problem.batch = batch;
    if (causal) problem.window.right = 0;
    return chosen(rows, problem) == "long";
  };
  CHECK(is_chosen(64, 2049, 4096) && !is_chosen(64, 2048, 4096) && !is_chosen(64, 8192, 4095));
  CHECK(is_chosen(8, 1024, 2048) && !is_chosen(9, 1024, 2048) && !is_chosen(8, 1023, 2048));
  CHECK(!is_chosen(1, 2049, 4096, /*causal=*/true));
}

TEST(a_causal_call_is_long_only_with_grouped_heads) {
  Problem problem = problem_of(6000, 6000);
  problem.window.right = 0;
  problem.heads = problem.kv_heads = 4;
  CHECK(!is_long(problem));
  problem.kv_heads = 2;
  CHECK(is_long(problem));
  Problem shorter = problem, windowed = problem;
  shorter.query_length = 5999;
  windowed.window.left = 1023;
  CHECK(!is_long(shorter) && !is_long(windowed));
}

TEST(a_row_needs_all_of_its_traits) {
  const std::vector rows = {row("any", 64, 64), row("both", 64, 64, kShort | kCausal)};
  Problem problem = problem_of(512, 512);
  CHECK(chosen(rows, problem) == "any");
  problem.window.right = 0;
  CHECK(chosen(rows, problem) == "both");
}

TEST(width_outweighs_other_traits) {
  const std::vector rows = {row("64", 64, 64), row("short 128", 128, 128, kShort)};
  CHECK(chosen(rows, problem_of(512, 512)) == "64");
}

TEST(dq_has_a_pass_where_many_queries_see_few_keys) {
  std::vector rows = {row("any", 64, 64), row("pass", 64, 64)};
  rows[1].splits_dq = true;
  rows[1].dq_most_keys = 700;
  const auto backward = [&](int batch, int queries, int keys, Window window = {}, int group = 1) {
    Problem problem = problem_of(queries, keys);
    problem.batch = batch;
    problem.heads = 8;
    problem.kv_heads = 8 / group;
    problem.window = window;
    return find_backward_row(rows, problem, VariantName::Plain, keys_against_a_pass(problem))->name;
  };
  CHECK(backward(64, 700, 700) == "pass");
  CHECK(backward(64, 701, 701) == "any");
  CHECK(backward(64, 900, 900, {.right = 0}) == "pass");
  CHECK(backward(64, 1000, 1000, {.right = 0}) == "any");
  CHECK(backward(64, 1398, 1398, {.right = 0}, /*group=*/4) == "pass");
  CHECK(backward(64, 1400, 1400, {.right = 0}, /*group=*/4) == "any");
  CHECK(backward(1, kMaxLength, kMaxLength, {.left = 400, .right = 0}) == "pass");
  CHECK(backward(64, 4096, 128) == "any");  // There is no accumulator.
  CHECK(backward(512, 32, 512) == "any");   // The keys outweigh the accumulator.
}

TEST(a_pass_for_dq_is_not_worth_a_wider_row) {
  std::vector rows = {row("64", 64, 64), row("pass", 128, 128)};
  rows[1].splits_dq = true;
  rows[1].dq_most_keys = 700;
  CHECK(find_backward_row(rows, problem_of(512, 512), VariantName::Plain, 512)->name == "64");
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
