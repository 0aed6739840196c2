// Plans the own pass of a broadcast bias's gradient on the host.
#include "plan/bias_pass.h"
#include "launch/flash/backward_passes.h"
#include "launch/flash/mask_source.h"
#include "launch/flash/planning.h"
#include "launch/split_sums.h"

namespace sdpa_ext::flash {
namespace {

// The gradient is contiguous, so it is summed as short rows.
SplitSum allocate_parts(const ScoreTensor& gradient, int64_t elements, int splits,
                        cuda::Context& context) {
  constexpr int kColumns = 8;
  return {.parts = {context.allocate<float>(splits * elements), 0, elements, kColumns},
          .total = {gradient.data, 0, 0, kColumns},
          .count = splits,
          .batch = 1,
          .heads = 1,
          .rows = static_cast<int>(elements / kColumns),
          .columns = kColumns};
}

}  // namespace

void run_grad_bias_pass(const cuda::FlashRow& row, const BackwardArguments& backward,
                        const ScoreTensor& gradient, cuda::Context& context) {
  constexpr int kQueries = GradBiasArguments::kQueries;
  const Problem& problem = backward.problem;
  const auto map_of = [&](const RowTensor& tensor, int columns, int rows) {
    return make_tensor_map(tensor, problem.dtype, columns, rows);
  };
  const BiasShape bias(problem, gradient);
  const int query_tiles = ceil_div(problem.query_length, kQueries);
  const int key_tiles = ceil_div(problem.key_length, row.bias_keys);
  const int tiles = checked_tile_count(int64_t{bias.batch} * bias.heads * query_tiles * key_tiles);
  const int blocks = context.hardware.multiprocessors;
  const int splits = choose_sharer_splits(tiles, bias.sharers, blocks);
  const SplitSum sum =
      splits > 1 ? allocate_parts(gradient, bias.elements, splits, context) : SplitSum{};
  const GradBiasArguments arguments{
      .query = map_of(problem.query, problem.head_dim, kQueries),
      .grad_out = map_of(backward.gradients.out, problem.value_dim, kQueries),
      .key = map_of(problem.key, problem.head_dim, GradBiasArguments::kStepKeys),
      .value = map_of(problem.value, problem.value_dim, GradBiasArguments::kStepKeys),
      .mask = for_tiles_of(kQueries, backward.mask),
      .problem = problem,
      .blocks = backward.blocks,
      .gradient = gradient,
      .parts = sum.parts,
      .works = static_cast<uint32_t>(tiles * splits),
      .sharers = bias.sharers,
      .key_tiles = Divisor(key_tiles),
      .query_tiles = Divisor(query_tiles),
      .bias_heads = Divisor(bias.heads),
      .bias_batch = Divisor(bias.batch),
      .splits = Divisor(splits),
      .sharing_heads = Divisor(problem.heads / bias.heads),
      .group_size = backward.group_size,
      .block_queries = Divisor(backward.blocks.queries)};
  row.bias_kernel->launch(&arguments, {static_cast<unsigned>(lesser(tiles * splits, blocks))},
                          context, cuda::LaunchOrder::Early);
  cuda::sum_splits({sum}, problem.dtype, context);
}

}  // namespace sdpa_ext::flash
