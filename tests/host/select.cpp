#include "plan/select.h"

#include <cstring>
#include <functional>
#include <future>
#include <random>
#include <set>

#include "check.h"
#include "plan/decode_plan.h"
#include "plan/efficient_choice.h"
#include "plan/flash_choice.h"
#include "plan/flash_tiles.h"
#include "plan/packing.h"
#include "plan/tangent_plan.h"

using namespace sdpa_ext;

namespace {

constexpr Hardware kCpu{};
constexpr Hardware kTuring{75, 40, 64 << 10, 4 << 20};
constexpr Hardware kAda{89, 128, 99 << 10, 72 << 20};
constexpr Hardware kHopper{90, 132, 227 << 10, 50 << 20};
constexpr Hardware kBlackwell{120, 170, 99 << 10, 96 << 20};

const Build kWheel = Build::of("80 90a");

Problem problem_of(DType dtype, int head_dim, int queries = 1024) {
  Problem problem;
  problem.dtype = dtype;
  problem.batch = 2;
  problem.heads = 8;
  problem.kv_heads = 2;
  problem.query_length = queries;
  problem.key_length = 4096;
  problem.head_dim = problem.value_dim = head_dim;
  return problem;
}

bool selects(Kernel kernel, const char* reason, const Problem& problem, const Request& request = {},
             const Hardware& hardware = kHopper, const Build& build = kWheel) {
  const Selection selection = select_kernel(problem, request, hardware, build);
  return selection.kernel == kernel && std::strstr(selection.reason, reason) != nullptr;
}

const Problem kPlain = problem_of(DType::BFloat16, 128);

}  // namespace

TEST(a_build_is_read_from_its_architectures) {
  CHECK(!Build::of("").runs_on(kHopper));
  CHECK(kWheel.flash && kWheel.runs_on(kAda) && kWheel.runs_on(kBlackwell) &&
        !kWheel.runs_on(kTuring));
  CHECK(!Build::of("90a").runs_on(kAda));
  CHECK(!Build::of("120 86").flash && Build::of("90a+PTX 120").flash);
}

TEST(a_gpu_is_claimed_only_with_an_image_for_it) {
  CHECK(Build::of("80 120").image_for(kAda) == 80);
  CHECK(Build::of("80 120").image_for(kHopper) == 0);
  CHECK(Build::of("80+PTX 120").image_for(kHopper) == 80);
  CHECK(Build::of("80 86 90a").image_for(kAda) == 86);
  CHECK(Build::of("80 90a").image_for(kBlackwell) == 90);
  CHECK(Build::of("80 100 121").image_for(kBlackwell) == 0);
  CHECK(selects(Kernel::Portable, "this build", kPlain, {}, kHopper, Build::of("80 120")));
}

TEST(hopper_runs_flash_in_16_bits_up_to_head_dim_256) {
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    for (int head_dim = 8; head_dim <= 256; head_dim += 8) {
      for (const Direction direction : {Direction::Forward, Direction::Backward}) {
        const Request request{Family::Flash, direction};
        CHECK(selects(Kernel::Flash, "sm_90", problem_of(dtype, head_dim), request), head_dim);
      }
    }
  }
}

TEST(efficient_takes_what_flash_cannot) {
  Problem wide_values = kPlain;
  wide_values.value_dim = 512;
  CHECK(selects(Kernel::Efficient, "over 256", wide_values, {.direction = Direction::Backward}));
  CHECK(selects(Kernel::Efficient, "over 128", problem_of(DType::Float32, 132)));
  CHECK(selects(Kernel::Efficient, "asked for", kPlain, {Family::Efficient}));
  CHECK(selects(Kernel::Efficient, "sm_90", kPlain, {}, kAda));
  CHECK(selects(Kernel::Efficient, "sm_90", kPlain, {}, kBlackwell));
  CHECK(selects(Kernel::Efficient, "this build", kPlain, {}, kHopper, Build::of("80")));
}

TEST(portable_takes_the_rest) {
  CHECK(selects(Kernel::Portable, "not on a CUDA GPU", kPlain, {}, kCpu));
  CHECK(selects(Kernel::Portable, "older", kPlain, {}, kTuring));
  CHECK(selects(Kernel::Portable, "this build", kPlain, {}, kAda, Build::of("90a")));
  CHECK(selects(Kernel::Portable, "float64", problem_of(DType::Float64, 64)));
  CHECK(selects(Kernel::Portable, "over 512", problem_of(DType::Float16, 520)));
  CHECK(selects(Kernel::Portable, "no scores", problem_of(DType::Float16, 64, 0)));
}

TEST(batch_invariance_binds_the_forward_only) {
  for (const int queries : {1, 1024}) {
    const Problem problem = problem_of(DType::BFloat16, 128, queries);
    const Request invariant{.batch_invariant = true};
    CHECK(selects(Kernel::Flash, "batch invariant", problem, invariant));
    CHECK(selects(Kernel::Portable, "batch invariant", problem, invariant, kAda));
    CHECK(selects(Kernel::Portable, "batch invariant", problem_of(DType::Float32, 64), invariant));
    CHECK(selects(Kernel::Portable, "batch invariant", problem,
                  {.family = Family::Efficient, .batch_invariant = true}));
    CHECK(selects(Kernel::Flash, "sm_90", problem,
                  {.direction = Direction::Backward, .batch_invariant = true}));
  }
}

TEST(few_queries_decode_forward_only) {
  const Problem step = problem_of(DType::BFloat16, 128, 1);
  CHECK(selects(Kernel::Decode, "few queries", step));
  CHECK(selects(Kernel::Decode, "few queries", step, {Family::Efficient}, kAda));
  CHECK(selects(Kernel::Flash, "sm_90", step, {Family::Flash, Direction::Backward}));
}

TEST(float32_runs_on_flash_from_65_queries) {
  for (const Direction direction : {Direction::Forward, Direction::Backward}) {
    const Request request{.direction = direction};
    CHECK(selects(Kernel::Flash, "sm_90", problem_of(DType::Float32, 128, 65), request));
    CHECK(selects(Kernel::Efficient, "no mod", problem_of(DType::Float32, 64),
                  {.direction = direction, .has_mod = true}));
  }
  CHECK(selects(Kernel::Efficient, "64 queries", problem_of(DType::Float32, 128, 64),
                {.direction = Direction::Backward}));
}

TEST(short_float32_calls_run_on_efficient) {
  Problem problem = problem_of(DType::Float32, 128, 128);
  problem.key_length = 128;
  CHECK(selects(Kernel::Efficient, "too small", problem));
  problem.batch = 170;
  CHECK(selects(Kernel::Efficient, "too small", problem, {.direction = Direction::Backward}));
  problem.key_length = 129;
  CHECK(selects(Kernel::Flash, "sm_90", problem));
  Problem brief = problem_of(DType::Float32, 16, 179);
  brief.key_length = 179;
  CHECK(selects(Kernel::Efficient, "too small", brief));
  CHECK(selects(Kernel::Efficient, "too small", brief, {.direction = Direction::Backward}));
  problem.key_length = 32;
  CHECK(selects(Kernel::Efficient, "32 keys", problem));
}

TEST(short_masked_calls_run_on_efficient_unless_they_fill_the_chip) {
  const bool entry = true;
  for (const Direction direction : {Direction::Forward, Direction::Backward}) {
    for (const int dim : {64, 128}) {
      Problem problem = problem_of(DType::BFloat16, dim, 32);
      problem.kv_heads = problem.heads;
      problem.key_length = 32;
      problem.mask = {const_cast<bool*>(&entry), DType::Bool, 32, 0, 0, 1};
      CHECK(selects(Kernel::Efficient, "short", problem, {.direction = direction}), dim);
      CHECK(
          selects(Kernel::Flash, "sm_90", problem, {.direction = direction, .keeps_family = true}));
      problem.batch = 64;
      problem.query_length = problem.key_length = 512;
      CHECK(selects(Kernel::Flash, "sm_90", problem, {.direction = direction}), dim);
    }
  }
}

TEST(a_wide_forward_runs_on_flash_unless_it_is_tiny_or_can_skip) {
  Problem problem = problem_of(DType::BFloat16, 512);
  CHECK(selects(Kernel::Flash, "sm_90", problem));
  CHECK(selects(Kernel::Efficient, "asked for", problem, {Family::Efficient}));
  CHECK(selects(Kernel::Efficient, "over 256", problem, {.has_mod = true}));
  CHECK(selects(Kernel::Portable, "batch invariant", problem, {.batch_invariant = true}));
  bool entry = true;
  Problem padded = problem, dropped = problem, tiny = problem;
  padded.mask = {&entry, DType::Bool, 4096, 0, 0, 1};
  dropped.dropout.probability = 0.1f;
  tiny.query_length = tiny.key_length = 16;
  for (const Problem& other : {padded, dropped, tiny}) {
    CHECK(selects(Kernel::Efficient, "over 256", other));
  }
}

TEST(a_selected_row_is_the_one_that_its_kernel_would_choose) {
  std::set<Kernel> seen;
  for (const int dim : {32, 64, 128, 192}) {
    for (const int queries : {1, 16, 100, 500}) {
      Problem problem = problem_of(DType::BFloat16, dim, queries);
      problem.key_length = greater(queries, 32);
      const auto [kernel, reason, row] = select_kernel(problem, {}, kHopper, kWheel);
      seen.insert(kernel);
      const auto flash = flash::choose_forward(kForwardTiles, problem, VariantName::Plain, kHopper);
      const int chosen = kernel == Kernel::Flash ? flash.row - kForwardTiles.data()
                         : kernel == Kernel::Decode
                             ? plan_decode(problem, kHopper).row
                             : efficient::choose(problem, false, kHopper).queries.row;
      CHECK(row == chosen, dim, queries, reason);
    }
  }
  CHECK(seen.size() == 3);
}

TEST(a_backward_runs_the_row_that_its_kernel_would_choose) {
  std::set<Kernel> seen;
  for (const int dim : {32, 64, 128, 192, 256}) {
    for (const int length : {16, 100, 500}) {
      Problem problem = problem_of(DType::BFloat16, dim, length);
      problem.key_length = length;
      const auto [kernel, reason, row] =
          select_kernel(problem, {.direction = Direction::Backward}, kHopper, kWheel);
      seen.insert(kernel);
      if (kernel == Kernel::Flash) {
        const auto flash = flash::choose_backward(kBackwardTiles, problem, VariantName::Plain,
                                                  flash::MaskGradientRoute::None, false, kHopper);
        CHECK(row == flash.row - kBackwardTiles.data(), dim, length);
      } else {
        const auto free = efficient::choose(problem, true, kHopper);
        const auto told = efficient::choose(problem, true, kHopper, {.forced = row});
        CHECK(told.keys.row == free.keys.row && told.microseconds == free.microseconds, dim,
              length);
      }
    }
  }
  CHECK(seen.size() == 2);
}

// Each problem is one change away from the one before, and a new thread remembers nothing.
TEST(a_selection_does_not_depend_on_those_before_it) {
  std::mt19937 random(1);
  const auto draw = [&](std::initializer_list<int> values) {
    return values.begin()[random() % values.size()];
  };
  alignas(16) char entries[16];
  const float slope = 1;
  Problem problem = problem_of(DType::BFloat16, 64, 64);
  Request request;
  Hardware hardware = kHopper;
  const std::function<void()> changes[] = {
      [&] { problem.dtype = random() % 2 ? DType::Float16 : DType::BFloat16; },
      [&] { problem.batch = draw({1, 16, 300}); },
      [&] { problem.heads = draw({8, 32}); },
      [&] { problem.kv_heads = draw({1, 8}); },
      [&] { problem.query_length = draw({1, 30, 200}); },
      [&] { problem.key_length = draw({8, 100, 500}); },
      [&] { problem.head_dim = draw({32, 64, 160}); },
      [&] { problem.value_dim = draw({32, 64, 160}); },
      [&] { problem.window.left = draw({-1, 16}); },
      [&] { problem.window.right = draw({-1, 0}); },
      [&] { problem.window.lower_right ^= true; },
      [&] { problem.dropout.probability = 0.1f * draw({0, 1}); },
      [&] { problem.softcap = draw({0, 0, 30}); },
      [&] { problem.scale = draw({1, 1, -1}); },
      [&] { problem.alibi_slopes = random() % 3 ? nullptr : &slope; },
      [&] { problem.mask.data = random() % 3 ? entries + draw({0, 4}) : nullptr; },
      [&] { problem.mask.dtype = random() % 2 ? DType::Bool : problem.dtype; },
      [&] { problem.mask.batch_stride = draw({0, 1 << 20}); },
      [&] { problem.mask.head_stride = draw({0, 1 << 16}); },
      [&] { problem.mask.query_stride = draw({0, 512}); },
      [&] { problem.mask.key_stride = draw({1, 1, 2}); },
      [&] { request.direction = random() % 2 ? Direction::Forward : Direction::Backward; },
      [&] { request.learns_mask ^= true; },
      [&] { hardware.multiprocessors = draw({16, 132}); }};
  for (int trial = 0; trial < 10000; ++trial) {
    changes[random() % std::size(changes)]();
    const auto select = [&] { return select_kernel(problem, request, hardware, kWheel); };
    const Selection fresh = std::async(std::launch::async, select).get(), recalled = select();
    CHECK(recalled.kernel == fresh.kernel && recalled.row == fresh.row, trial);
  }
}

TEST(float32_decodes_too) {
  CHECK(selects(Kernel::Decode, "few queries", problem_of(DType::Float32, 256, 1), {}, kAda));
  CHECK(selects(Kernel::Efficient, "over 128", problem_of(DType::Float32, 256, 64)));
}

TEST(float32_decodes_few_keys_only_for_large_groups_or_wide_heads) {
  Problem step = problem_of(DType::Float32, 64, 1);
  step.key_length = 32;
  CHECK(selects(Kernel::Decode, "few queries", step));
  step.kv_heads = 4;
  CHECK(selects(Kernel::Efficient, "64 queries", step));
  step.head_dim = 72;
  CHECK(selects(Kernel::Decode, "few queries", step));
}

TEST(one_query_on_a_short_cache_decodes) {
  for (const int dim : {16, 64, 128}) {
    for (const int keys : {2, 22, 98, 472}) {
      Problem step = problem_of(DType::BFloat16, dim, 1);
      step.key_length = keys;
      CHECK(selects(Kernel::Decode, "few queries", step), dim, keys);
    }
  }
}

TEST(heads_are_packed_only_where_their_keys_are_many) {
  Problem chunk = problem_of(DType::BFloat16, 128, 23);
  CHECK(!gains_by_packing(chunk));
  chunk.batch = 16;
  CHECK(gains_by_packing(chunk));
}

TEST(few_queries_go_to_flash_where_it_is_faster) {
  const int32_t lengths = 0;
  Problem step = problem_of(DType::BFloat16, 128, 1);
  step.key_length = 2048;
  step.batch = 200;
  CHECK(selects(Kernel::Decode, "few queries", step));
  step.query_length = 5;
  CHECK(selects(Kernel::Flash, "sm_90", step));
  CHECK(selects(Kernel::Decode, "few queries", step, {}, kAda));
  step.kv_heads = step.heads;
  CHECK(selects(Kernel::Flash, "sm_90", step));
  step.key_lengths = &lengths;
  CHECK(selects(Kernel::Decode, "few queries", step));
  step.key_length = 32768;
  CHECK(selects(Kernel::Flash, "sm_90", step));
}

TEST(few_queries_decode_where_flash_would_leave_multiprocessors_idle) {
  Problem problem = problem_of(DType::BFloat16, 128, 8);
  problem.kv_heads = problem.heads;
  problem.key_length = 16384;
  problem.batch = 6;
  CHECK(selects(Kernel::Decode, "few queries", problem));
  problem.batch = 8;
  CHECK(selects(Kernel::Flash, "sm_90", problem));
}

TEST(narrow_heads_decode_only_a_warps_queries) {
  Problem step = problem_of(DType::BFloat16, 32, 16);
  step.kv_heads = step.heads;
  step.batch = 113;
  CHECK(selects(Kernel::Decode, "few queries", step));
  for (const int keys : {1024, 4096}) {
    step.query_length = 64;
    step.key_length = keys;
    CHECK(selects(Kernel::Flash, "sm_90", step), keys);
  }
}

TEST(a_large_batch_of_short_caches_decodes) {
  Problem step = problem_of(DType::BFloat16, 64, 1);
  step.kv_heads = step.heads;
  step.batch = 4096;
  step.key_length = 8;
  CHECK(selects(Kernel::Decode, "few queries", step));
}

TEST(every_cuda_kernel_reads_pages) {
  Problem paged = kPlain;
  paged.pages = {.width = 256, .count = 999, .size = Divisor(16)};
  CHECK(selects(Kernel::Flash, "sm_90", paged));
  CHECK(selects(Kernel::Efficient, "sm_90", paged, {}, kAda));
  paged.pages.size = Divisor(20);
  CHECK(selects(Kernel::Efficient, "page size", paged));
  CHECK(selects(Kernel::Flash, "batch invariant", paged, {.batch_invariant = true}));
  paged.query_length = 1;
  CHECK(selects(Kernel::Decode, "few queries", paged));
}

TEST(latent_attention_needs_the_value_in_the_key_and_a_forward_on_hopper) {
  Problem latent = problem_of(DType::BFloat16, 576, 1);
  latent.value_dim = 512;
  CHECK(selects(Kernel::Portable, "over 512", latent));
  latent.value_in_key = true;
  CHECK(selects(Kernel::Flash, "view", latent));
  CHECK(selects(Kernel::Portable, "over 512", latent, {}, kAda));
  CHECK(selects(Kernel::Portable, "over 512", latent, {.direction = Direction::Backward}));
}

TEST(pytorch_keeps_only_what_it_does_as_well) {
  const auto beaten = [](Kernel kernel, DType dtype, bool has_mask, const Hardware& hardware) {
    return best_stock_kernel_beaten(kernel, dtype, has_mask, hardware, kWheel);
  };
  CHECK(beaten(Kernel::Portable, DType::Float32, false, kCpu) == StockKernel::Math);
  CHECK(beaten(Kernel::Efficient, DType::BFloat16, false, kHopper) == StockKernel::Flash);
  CHECK(beaten(Kernel::Efficient, DType::BFloat16, false, kAda) == StockKernel::Efficient);
  CHECK(beaten(Kernel::Efficient, DType::BFloat16, true, kAda) == StockKernel::Flash);
  CHECK(beaten(Kernel::Efficient, DType::Float32, false, kAda) == StockKernel::Flash);
  CHECK(beaten(Kernel::Efficient, DType::BFloat16, true, kBlackwell) == StockKernel::Efficient);
  CHECK(beaten(Kernel::Efficient, DType::Float32, true, kBlackwell) == StockKernel::Flash);
}

TEST(hopper_carries_tangents_in_16_bits_up_to_head_dim_128) {
  const auto fuses = [](const Problem& problem, const Hardware& hardware = kHopper) {
    return select_tangent_kernel(problem, hardware, kWheel).kernel == Kernel::Flash;
  };
  Problem capped = kPlain, dropped = kPlain, wide_value = kPlain;
  capped.softcap = 30.f;
  dropped.dropout.probability = 0.1f;
  wide_value.value_dim = 136;
  CHECK(fuses(kPlain) && fuses(problem_of(DType::Float16, 3, 1)));
  CHECK(!fuses(capped) && !fuses(dropped) && !fuses(wide_value));
  CHECK(!fuses(problem_of(DType::Float32, 64)) && !fuses(kPlain, kAda) && !fuses(kPlain, kCpu));
}

TEST(a_short_call_carries_tangents_though_its_backward_is_efficient) {
  bool entry = true;
  Problem tiny = problem_of(DType::Float16, 64, 32);
  tiny.kv_heads = tiny.heads;
  tiny.key_length = 32;
  tiny.mask = {&entry, DType::Bool, 32, 0, 0, 1};
  const Request backward{.direction = Direction::Backward};
  CHECK(select_kernel(tiny, backward, kHopper, kWheel).kernel == Kernel::Efficient);
  CHECK(select_tangent_kernel(tiny, kHopper, kWheel).kernel == Kernel::Flash);
}

TEST(every_variant_has_tiles_for_tangents) {
  using enum VariantName;
  for (const VariantName variant : {Plain, Alibi, Bits, Bias, General}) {
    for (int head_dim = 8; head_dim <= 128; head_dim += 8) {
      const TangentRow* row = find_tangent_row(problem_of(DType::Float16, head_dim), variant);
      CHECK(row != nullptr && row->dim >= head_dim);
      CHECK(row->variant == (variant == Bits ? Bias : variant == Alibi ? General : variant));
      CHECK(row->hvp_query.queries % row->hvp_key.queries == 0);
    }
  }
}
