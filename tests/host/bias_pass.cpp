#include "plan/bias_pass.h"

#include "check.h"

using namespace sdpa_ext;

namespace {

constexpr int kBlocks = 132;

Problem problem_of(int batch, int heads, int length) {
  Problem problem;
  problem.dtype = DType::BFloat16;
  problem.batch = batch;
  problem.heads = problem.kv_heads = heads;
  problem.query_length = problem.key_length = length;
  return problem;
}

ScoreTensor gradient_of(bool has_batch, bool has_heads, DType dtype = DType::BFloat16) {
  return {nullptr, dtype, has_batch, has_heads, 1, 1};
}

bool takes_a_pass(const Problem& problem, bool ordered, DType dtype = DType::BFloat16) {
  Hardware hardware{};
  hardware.l2_cache = 50 << 20;
  return bias_takes_a_pass(problem, gradient_of(false, true, dtype), 32, ordered, hardware);
}

}  // namespace

TEST(sharers_are_counted_along_the_broadcast_dims) {
  const Problem problem = problem_of(6, 5, 256);
  CHECK(BiasShape(problem, gradient_of(false, true)).sharers == 6);
  CHECK(BiasShape(problem, gradient_of(true, false)).sharers == 5);
  CHECK(BiasShape(problem, gradient_of(false, false)).sharers == 30);
}

TEST(a_small_or_much_shared_bias_takes_the_pass_only_for_its_order) {
  CHECK(takes_a_pass(problem_of(16, 16, 1024), false));
  for (const Problem& problem : {problem_of(16, 12, 512), problem_of(64, 16, 1024)}) {
    CHECK(!takes_a_pass(problem, false));
    CHECK(takes_a_pass(problem, true));
  }
}

TEST(the_pass_needs_one_band_and_aligned_rows_of_the_dtype) {
  Problem problem = problem_of(16, 16, 1024);
  CHECK(!takes_a_pass(problem, true, DType::Float32));
  CHECK(!takes_a_pass(problem_of(16, 16, 1001), true));
  const int lengths[16] = {};
  problem.key_lengths = lengths;
  CHECK(!takes_a_pass(problem, true));
}

TEST(splits_fill_the_chip_and_none_is_empty) {
  CHECK(choose_sharer_splits(512, 16, kBlocks) == 1);
  CHECK(24 * choose_sharer_splits(24, 384, kBlocks) >= 0.9 * kBlocks);
  for (int tiles = 1; tiles <= 300; ++tiles) {
    for (int sharers = 1; sharers <= 400; ++sharers) {
      const int splits = choose_sharer_splits(tiles, sharers, kBlocks);
      CHECK((splits - 1) * ceil_div(sharers, splits) < sharers, tiles, sharers, splits);
      CHECK(splits == 1 || tiles * splits <= 2 * kBlocks, tiles, sharers, splits);
    }
  }
}
