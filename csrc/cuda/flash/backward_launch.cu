// Plans a flash backward on the host: the kernel, its tensor maps, its schedule and its sums.
#include "cuda/flash/backward_passes.h"
#include "cuda/flash/mask_source.h"
#include "cuda/flash/planning.h"
#include "cuda/flash/row_terms.cuh"
#include "cuda/flash/tensor_map.h"
#include "cuda/runtime.cuh"

namespace sdpa_ext::flash {
namespace {

bool is_triangle(const Problem& problem) {
  return problem.window.right >= 0 && problem.window.left < 0 && !problem.is_ragged();
}

// Whether a backward's plane, or the planes of two rounds of tickets, stream much more than the
// cache holds: Q and dO in 16 bits, and dQ in 32.
bool overflows_cache(const Problem& problem, int key_tiles, const Hardware& hardware) {
  const int64_t plane = int64_t{6 * problem.head_dim + 2 * problem.value_dim} *
                        problem.query_length * problem.group_size();
  return plane > hardware.l2_cache / 4 ||
         plane * 2 * hardware.multiprocessors / key_tiles > 2 * int64_t{hardware.l2_cache};
}

// Fills in the queue and the chores, and returns their counters.
Counters plan_backward_queue(BackwardArguments& arguments, const Workload& work, int blocks,
                             bool does_chores, cuda::Context& context) {
  const Problem& problem = arguments.problem;
  const Schedule schedule = plan_schedule(work, blocks);
  const int planes = schedule.planes;
  Chores& chores = arguments.chores;
  chores.tiles =
      checked_tile_count(int64_t{problem.batch} * problem.heads * arguments.blocks.tiles.value());
  chores.tiles_per_plane = Divisor(chores.tiles / planes);
  // The chores need a head start of the first round of tickets, and a little more.
  const int first_planes = does_chores ? schedule.planes_begun(blocks + blocks / 4) : planes;
  chores.prepared_before = first_planes * chores.tiles_per_plane.value();
  chores.warps = does_chores ? blocks * Chores::kWarps : 0;

  const int size = kMostPasses + 1 + (does_chores ? 2 * planes : 0) + chores.warps;
  uint32_t* counters = context.allocate<uint32_t>(size);
  arguments.queue = {schedule, counts_tickets(problem, work) ? counters : nullptr};
  chores.claimed = counters + kMostPasses;
  chores.prepared = chores.claimed + 1;
  chores.retired = chores.prepared + planes;
  chores.unfinished = chores.retired + planes;
  return {counters, size};
}

float* allocate_zeros(int64_t floats, cuda::Context& context) {
  float* data = context.allocate<float>(floats);
  cuda::fill_with_zeros(data, floats * sizeof(float), context);
  return data;
}

QueryBlocks plan_query_blocks(const Problem& problem, const MaskSource& mask,
                              const BackwardKernel& kernel, cuda::Context& context) {
  const int tile_queries = kernel.queries;
  QueryBlocks blocks{};
  blocks.queries = tile_queries;
  blocks.tiles = Divisor(ceil_div(problem.query_length, tile_queries));
  blocks.per_head = problem.is_ragged()
                        ? problem.ragged.total_queries / tile_queries + problem.batch
                        : blocks.tiles.value();
  blocks.sum_chunks = ceil_div(problem.head_dim, 16);
  const int count =
      checked_tile_count(int64_t{problem.stored_batch()} * problem.heads * blocks.per_head);
  blocks.terms = context.allocate<float>(int64_t{count} * floats_in_row_terms(tile_queries));
  // When one tile holds all the keys and visits every query, there is nothing to sum.
  const bool visits_all = !problem.is_ragged() && problem.key_lengths == nullptr &&
                          mask.summary.cells == nullptr && problem.window.left < 0 &&
                          !(problem.window.bounded() && problem.window.lower_right);
  if (kernel.grad_query.launch == nullptr && (problem.key_length > kernel.keys || !visits_all)) {
    blocks.sums = context.allocate<float4>(int64_t{count} * blocks.sum_chunks * tile_queries * 4);
  }
  return blocks;
}

MaskGradientRoute mask_gradient_route(const Problem& problem, const ScoreTensor& gradient) {
  if (gradient.data == nullptr) return MaskGradientRoute::None;
  if ((gradient.query_stride == 0 && problem.query_length > 1) || gradient.key_stride == 0) {
    return MaskGradientRoute::Scatter;
  }
  if ((gradient.batch_stride == 0 && problem.batch > 1) ||
      (gradient.head_stride == 0 && problem.heads > 1)) {
    return MaskGradientRoute::Tiles;
  }
  const bool aligned = gradient.dtype == problem.dtype && problem.key_length % 8 == 0;
  // What the kernel has in shared memory includes the cap's derivative.
  return aligned && problem.softcap == 0.f ? MaskGradientRoute::Rows : MaskGradientRoute::Elements;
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
  if (plan.route == MaskGradientRoute::Rows) {
    plan.map = make_tensor_map(
        {gradient.data, gradient.batch_stride, gradient.head_stride, gradient.query_stride},
        gradient.dtype, problem.key_length, tile_queries, Columns::Keys);
  }
  if (plan.route == MaskGradientRoute::Tiles) {
    const int tiles = ceil_div(problem.query_length, tile_queries);
    plan.head_stride = heads > 1 ? tiles : 0;
    plan.batch_stride = batch > 1 ? heads * tiles : 0;
    plan.sum_chunks = ceil_div(problem.key_length, 16);
    plan.floats = int64_t{batch} * heads * tiles * plan.sum_chunks * tile_queries * 16;
    plan.sums = allocate_zeros(plan.floats, context);
  } else if (plan.route == MaskGradientRoute::Scatter) {
    plan.floats = elements;
    plan.sums = allocate_zeros(plan.floats, context);
  } else if (tiles_are_uneven(problem, mask)) {
    // The kernel writes only the tiles that it visits.
    cuda::fill_with_zeros(gradient.data, elements * size_of(gradient.dtype), context);
  }
  return plan;
}

Splits plan_splits(const Problem& problem, int tile_queries, int key_tiles, int resident_blocks,
                   cuda::Context& context) {
  const int group = problem.group_size();
  const int query_tiles = ceil_div(problem.query_length, tile_queries);
  const int shares = choose_shares(int64_t{problem.batch} * problem.kv_heads * key_tiles,
                                   int64_t{group} * query_tiles, tile_queries,
                                   problem.window.bounded(), resident_blocks);
  Splits splits{};
  splits.of_heads = lesser(shares, group);
  while (group % splits.of_heads != 0) --splits.of_heads;
  splits.heads_in_each = Divisor(group / splits.of_heads);
  splits.of_queries = Divisor(lesser(shares / splits.of_heads, query_tiles));
  splits.count = Divisor(splits.of_heads * splits.of_queries.value());
  if (splits.count.value() == 1) return splits;
  const int64_t rows = int64_t{problem.stored_batch()} * problem.kv_heads * problem.stored_keys();
  float* sums = allocate_zeros(rows * (problem.head_dim + problem.value_dim), context);
  const auto dense = [&](float* data, int columns) {
    const int64_t plane = int64_t{problem.stored_keys()} * columns;
    return RowTensor{data, problem.is_ragged() ? 0 : problem.kv_heads * plane, plane, columns};
  };
  splits.key_sums = dense(sums, problem.head_dim);
  splits.value_sums = dense(sums + rows * problem.head_dim, problem.value_dim);
  return splits;
}

const BackwardKernel& choose_backward_kernel(const Problem& problem, const Gradients& gradients,
                                             const cuda::Context& context) {
  const MaskGradientRoute route = mask_gradient_route(problem, gradients.mask);
  const VariantName variant =
      route >= MaskGradientRoute::Elements ? VariantName::General : variant_for(problem);
  Situation situation = backward_situation(problem, context.hardware);
  if (context.forces_extra_passes) situation = {.small = false, .dq_keys = 0};
  // That route stores the dS which the kernel puts in shared memory for the sake of dQ.
  if (route == MaskGradientRoute::Rows) situation.dq_keys = Situation::kNoPassForDq;
  return choose_kernel(backward_kernels(), problem, variant, situation, "SDPA_EXT_BACKWARD_ROW");
}

}  // namespace
}  // namespace sdpa_ext::flash

namespace sdpa_ext::cuda {

using namespace flash;

void flash_backward(const Problem& problem, const Outputs& outputs, const Gradients& gradients,
                    Context& context) {
  const BackwardKernel& kernel = choose_backward_kernel(problem, gradients, context);
  BackwardArguments arguments{
      .query = make_tensor_map(problem.query, problem.dtype, problem.head_dim, kernel.queries),
      .key = make_tensor_map(problem.key, problem.dtype, problem.head_dim, kernel.keys),
      .value = make_tensor_map(problem.value, problem.dtype, problem.value_dim, kernel.keys),
      .grad_out = make_tensor_map(gradients.out, problem.dtype, problem.value_dim, kernel.queries),
      .grad_key = make_tensor_map(gradients.key, problem.dtype, problem.head_dim, 64),
      .grad_value = make_tensor_map(gradients.value, problem.dtype, problem.value_dim, 64),
      .mask = prepare_mask(problem, kernel.key.variant, kernel.queries, context),
      .problem = problem,
      .outputs = outputs,
      .gradients = gradients};
  const MaskSource& mask = arguments.mask;
  const int key_tiles = ceil_div(problem.key_length, kernel.keys);
  const int resident_blocks = context.hardware.multiprocessors * kernel.blocks_per_multiprocessor;
  arguments.blocks = plan_query_blocks(problem, mask, kernel, context);
  arguments.mask_gradient =
      plan_mask_gradient(problem, gradients.mask, mask, kernel.queries, context);
  arguments.splits = plan_splits(problem, kernel.queries, key_tiles, resident_blocks, context);

  const Workload work{.batch = problem.batch,
                      .heads = problem.kv_heads,
                      .tiles = key_tiles * arguments.splits.count.value(),
                      .uneven = tiles_are_uneven(problem, mask),
                      .last_tile_first = false,
                      .heads_outermost = batch_shares_bias(problem),
                      .all_in_groups = is_triangle(problem) &&
                                       overflows_cache(problem, key_tiles, context.hardware)};
  const int blocks = count_blocks(work, kernel.blocks_per_multiprocessor, context.hardware);
  const Counters counters =
      plan_backward_queue(arguments, work, blocks, kernel.does_chores, context);

  if (kernel.grad_query.launch != nullptr) {
    run_grad_query_pass(kernel.grad_query, arguments, context);
  } else {
    prepare_backward(arguments, counters, context);
  }
  kernel.launch(arguments, blocks, context);
  finish_backward(arguments, context);
}

}  // namespace sdpa_ext::cuda
