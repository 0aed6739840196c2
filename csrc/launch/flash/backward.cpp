// Plans a flash backward on the host: the kernel, its tensor maps, its schedule and its
// accumulators.
#include "launch/flash/backward_passes.h"
#include "launch/flash/mask_source.h"
#include "launch/flash/planning.h"
#include "launch/flash/split_copies.h"
#include "launch/probes.h"
#include "launch/runtime.h"
#include "launch/scratch.h"
#include "launch/split_sums.h"
#include "launch/user_mod.h"
#include "plan/bias_pass.h"

namespace sdpa_ext::flash {
namespace {

bool is_triangle(const Problem& problem) {
  return problem.window.right >= 0 && problem.window.left < 0 && !problem.is_ragged();
}

// Whether a backward's (batch, head), or the (batch, head) pairs of two rounds of work tiles,
// stream more than the cache keeps: Q and dO in 16 bits, and dQ in 32. Ungrouped heads have short
// tiles, of which only the last few suffer.
bool overflows_cache(const Problem& problem, int key_tiles, const Hardware& hardware) {
  const int64_t batch_head = int64_t{6 * problem.head_dim + 2 * problem.value_dim} *
                             problem.query_length * problem.group_size();
  const double most = (problem.group_size() > 1 ? 0.75 : 2.0) * hardware.l2_cache;
  return batch_head > hardware.l2_cache / 4 ||
         batch_head * 2 * hardware.multiprocessors / key_tiles > most;
}

// Fills in the work queue and the process queue, and returns their counters.
Counters plan_backward_queue(BackwardArguments& arguments, const Workload& work, int blocks,
                             bool processes_in_kernel, cuda::Context& context) {
  const Problem& problem = arguments.problem;
  const Schedule schedule = plan_schedule(work, blocks);
  const int batch_heads = schedule.batch_heads;
  ProcessQueue& processing = arguments.processing;
  processing.tiles =
      checked_tile_count(int64_t{problem.batch} * problem.heads * arguments.blocks.tiles.value());
  processing.tiles_per_batch_head = Divisor(processing.tiles / batch_heads);
  // The process warps need a head start of the first round of work tiles, and a little more.
  const int first_batch_heads =
      processes_in_kernel ? schedule.batch_heads_begun(blocks + blocks / 4) : batch_heads;
  processing.preprocessed_before = first_batch_heads * processing.tiles_per_batch_head.value();
  processing.warps = processes_in_kernel ? blocks * arguments.process_warps() : 0;

  arguments.queue = {schedule};
  const bool counts = arguments.turns.any() || needs_counter(work, blocks);
  if (!counts && !processes_in_kernel) return {};

  const int size = kMostPasses + 1 + (processes_in_kernel ? 2 * batch_heads : 0) + processing.warps;
  uint32_t* counters = context.allocate<uint32_t>(size);
  if (counts) arguments.queue.taken = counters;
  processing.claimed = counters + kMostPasses;
  processing.preprocessed = processing.claimed + 1;
  processing.retired = processing.preprocessed + batch_heads;
  processing.unfinished = processing.retired + batch_heads;
  return {counters, size};
}

int count_of(const QueryBlocks& blocks, const Problem& problem) {
  return checked_tile_count(int64_t{problem.stored_batch()} * problem.heads * blocks.per_head);
}

QueryBlocks plan_query_blocks(const Problem& problem, int tile_queries, DqStrategy strategy,
                              cuda::Context& context) {
  QueryBlocks blocks{};
  blocks.queries = tile_queries;
  blocks.tiles = Divisor(ceil_div(problem.query_length, tile_queries));
  blocks.per_head = problem.tiles_per_head(problem.stored_queries(), tile_queries);
  blocks.chunks = ceil_div(problem.head_dim, 16);
  const int count = count_of(blocks, problem);
  const int floats = floats_in_lse_and_delta(tile_queries, problem.dtype == DType::Float32);
  blocks.lse_delta = context.allocate<float>(int64_t{count} * floats);
  if (strategy == DqStrategy::Accumulate) {
    blocks.accumulator =
        context.allocate<float4>(int64_t{count} * blocks.chunks * tile_queries * 4);
  }
  return blocks;
}

MaskGradient plan_mask_gradient(const Problem& problem, const ScoreTensor& gradient,
                                const MaskSource& mask, int tile_queries, cuda::Context& context) {
  MaskGradient plan{.route = mask_gradient_route(problem, gradient)};
  if (plan.route == MaskGradientRoute::None) return plan;
  const int batch = gradient.batch_stride != 0 ? problem.batch : 1;
  const int heads = gradient.head_stride != 0 ? problem.heads : 1;
  const int64_t elements = int64_t{batch} * heads *
                           (gradient.query_stride != 0 ? problem.query_length : 1) *
                           (gradient.key_stride != 0 ? problem.key_length : 1);
  if (plan.route == MaskGradientRoute::Tiles) {
    const int tiles = ceil_div(problem.query_length, tile_queries);
    plan.head_stride = heads > 1 ? tiles : 0;
    plan.batch_stride = batch > 1 ? heads * tiles : 0;
    plan.chunks = ceil_div(problem.key_length, 16);
    plan.floats = int64_t{batch} * heads * tiles * plan.chunks * tile_queries * 16;
    plan.accumulator = cuda::allocate_zeros(plan.floats, context);
  } else if (plan.route == MaskGradientRoute::Scatter) {
    plan.floats = elements;
    plan.accumulator = cuda::allocate_zeros(plan.floats, context);
  } else if (tiles_are_uneven(problem, mask)) {
    // The kernel writes only the tiles that it visits.
    cuda::fill_bytes(gradient.data, 0, elements * size_of(gradient.dtype), context);
  }
  return plan;
}

int count_splits(const Problem& problem, const Workload& work, int tile_queries,
                 DqStrategy strategy, int resident_blocks) {
  int count = choose_splits(problem, work.tiles, tile_queries, work.uneven, resident_blocks);
  if (work.all_in_groups && problem.group_size() > 1 && strategy == DqStrategy::Accumulate) {
    const int batch_heads = checked_tile_count(int64_t{work.batch} * work.heads);
    const int64_t steps = most_steps(problem, tile_queries);
    count = greater(count, splits_for_the_cache(batch_heads, work.tiles, steps, resident_blocks));
  }
  return count;
}

// One addend has no order.
TurnWords plan_turns(const BackwardArguments& arguments, int key_tiles, cuda::Context& context) {
  const Problem& problem = arguments.problem;
  const auto words = [&](int64_t count) {
    return cuda::allocate_zeros<uint32_t>(count * TurnWords::kEach, context);
  };
  TurnWords turns{};
  if (arguments.blocks.accumulator != nullptr && key_tiles > 1) {
    turns.of_queries = words(count_of(arguments.blocks, problem));
  }
  if (arguments.splits.count.value() > 1) {
    turns.of_keys = words(int64_t{2} * problem.batch * problem.kv_heads * key_tiles);
  }
  return turns;
}

const cuda::FlashRow& choose_backward_row(const Problem& problem, const Gradients& gradients,
                                          bool ordered, const cuda::Context& context) {
  const MaskGradientRoute route = mask_gradient_route(problem, gradients.mask);
  const bool avoids_accumulator =
      cuda::probes.force_extra_passes || (ordered && turns_would_queue(problem, context.hardware));
  const AllowedRows rows =
      cuda::probes.backward_rows(avoids_accumulator ? -1 : context.selected_row);
  const auto find = [&](VariantName variant) {
    return choose_backward(cuda::flash_backward_rows(), problem, variant, route, avoids_accumulator,
                           context.hardware, rows)
        .row;
  };
  return choose_row(problem, backward_variant_for(problem, route), context, find);
}

// The queue has a counter for each pass.
void run_passes(const cuda::FlashRow& row, BackwardArguments& arguments, int blocks,
                const cuda::Context& context) {
  const cuda::Grid2D grid{static_cast<unsigned>(blocks)};
  row.kernel->launch(&arguments, grid, context, cuda::LaunchOrder::Early);
  if (row.second_pass == nullptr) return;
  if (arguments.queue.taken != nullptr) ++arguments.queue.taken;
  row.second_pass->launch(&arguments, grid, context, cuda::LaunchOrder::Early);
}

}  // namespace
}  // namespace sdpa_ext::flash

namespace sdpa_ext::cuda {

using namespace flash;

void flash_backward(const Problem& problem, const Outputs& outputs, const Gradients& wanted,
                    bool ordered, Context& context) {
  // A broadcast mask's gradient has an order only where one block owns each tile of it.
  const MaskGradientRoute route = mask_gradient_route(problem, wanted.mask);
  const bool mask_has_own_pass =
      ordered && (route == MaskGradientRoute::Tiles || route == MaskGradientRoute::Scatter);
  Gradients gradients = wanted;
  if (mask_has_own_pass) gradients.mask = {};

  const MaskTabulation tabulation(problem, context);
  const FlashRow& row = choose_backward_row(problem, gradients, ordered, context);
  const auto map_of = [&](const RowTensor& tensor, int columns, int rows) {
    return make_tensor_map(tensor, problem.dtype, columns, rows);
  };
  BackwardArguments arguments{{problem, outputs, gradients}};
  arguments.group_size = Divisor(problem.group_size());
  arguments.key = map_of(problem.key, problem.head_dim, row.keys);
  arguments.value = map_of(problem.value, problem.value_dim, row.keys);
  SplitQueries copies{};
  if (problem.dtype == DType::Float32) {
    const int dim = row.key.head_dim;
    for (RowTensor* copy : {&copies.query, &copies.grad_out}) {
      *copy = allocate_rows(problem, problem.heads, problem.stored_queries(), dim, context);
    }
    arguments.query = map_of(copies.query, dim, row.queries);
    arguments.grad_out = map_of(copies.grad_out, dim, row.queries);
  } else {
    arguments.query = map_of(problem.query, problem.head_dim, row.queries);
    arguments.grad_out = map_of(gradients.out, problem.value_dim, row.queries);
    arguments.grad_key = map_of(gradients.key, problem.head_dim, 64);
    arguments.grad_value = map_of(gradients.value, problem.value_dim, 64);
  }
  arguments.mask = prepare_mask(problem, row.key.variant, row.queries, context);
  const MaskSource& mask = arguments.mask;
  // A copy of the mask has only the parts that the backward kernel reads.
  const bool bias_has_own_pass =
      route == MaskGradientRoute::Tiles && row.bias_kernel != nullptr && !mask.is_copy &&
      bias_takes_a_pass(problem, wanted.mask, row.bias_most_sharers, ordered, context.hardware);
  if (bias_has_own_pass) arguments.gradients.mask = gradients.mask = {};
  const int key_tiles = ceil_div(problem.key_length, row.keys);
  const int resident_blocks = context.hardware.multiprocessors * row.blocks_per_sm;
  const bool has_bits = mask.route == MaskRoute::Bits;
  const DqStrategy strategy =
      dq_strategy(problem, row.keys, row.dq_kernel != nullptr, mask.skips_tiles() && !has_bits);
  arguments.mask.visits_all = has_bits && strategy == DqStrategy::Store;
  arguments.blocks = plan_query_blocks(problem, row.queries, strategy, context);
  arguments.mask_gradient = plan_mask_gradient(problem, gradients.mask, mask, row.queries, context);
  if (route == MaskGradientRoute::Rows) {
    const ScoreTensor& target = gradients.mask;
    arguments.grad_mask =
        make_tensor_map({target.data, target.batch_stride, target.head_stride, target.query_stride},
                        target.dtype, problem.key_length, row.queries, Columns::Keys);
  }
  const bool in_groups =
      is_triangle(problem) && overflows_cache(problem, key_tiles, context.hardware);
  Workload work{.batch = problem.batch,
                .heads = problem.kv_heads,
                .tiles = key_tiles,
                .uneven = tiles_are_uneven(problem, mask),
                .unforeseen = tiles_are_unforeseen(problem, mask),
                .last_tile_first = false,
                .heads_outermost = batch_shares_bias(problem),
                .all_in_groups = in_groups};
  const int splits = count_splits(problem, work, row.queries, strategy, resident_blocks);
  const auto [key_sum, value_sum] =
      splits > 1 ? split_by_keys(problem, gradients, 1, Parts::AddedTo, context) : KeySums{};
  arguments.splits = {Divisor(splits), key_sum.parts, value_sum.parts};
  work.tiles *= splits;
  if (ordered) arguments.turns = plan_turns(arguments, key_tiles, context);
  work.unforeseen |= arguments.turns.any();  // Tiles that wait for earlier ones keep their order.
  arguments.store_warps = arguments.turns.of_queries != nullptr && row.staging ? 2 : 1;

  int blocks = count_blocks(work, row.blocks_per_sm, context.hardware);
  // A block can then sum the gradient of its tile of the bias over the batch.
  if (route == MaskGradientRoute::Tiles && row.blocks_per_sm > 1) {
    if (const int keeping = blocks_that_keep_their_tile(work, blocks)) blocks = keeping;
  }
  if (arguments.turns.of_queries != nullptr) {
    work.least_in_group =
        heads_for_ordered_sums(typical_steps(problem, row.queries, row.keys), splits, blocks);
  }
  const Counters counters =
      plan_backward_queue(arguments, work, blocks, row.processes_in_kernel, context);

  if (strategy == DqStrategy::OwnPass) {
    run_grad_query_pass(row, arguments, copies, context);
  } else {
    preprocess_backward(arguments, counters, context);
  }
  run_passes(row, arguments, blocks, context);
  postprocess_backward(arguments, context);
  sum_splits({key_sum, value_sum}, problem.dtype, context);
  if (bias_has_own_pass) {
    run_grad_bias_pass(row, arguments, wanted.mask, context);
  } else if (mask_has_own_pass) {
    efficient_mask_gradient(problem, mask.blocks, outputs, wanted, context);
  }
}

}  // namespace sdpa_ext::cuda
