// Plans the flash kernels that carry tangents: the JVP, and the HVP's two passes.
#include <deque>
#include <map>
#include <sstream>
#include <vector>

#include "device/sm90/tangent/arguments.h"
#include "launch/flash/mask_source.h"
#include "launch/flash/planning.h"
#include "launch/split_sums.h"
#include "plan/query_splits.h"
#include "plan/tangent_plan.h"

namespace sdpa_ext::flash {
namespace {

struct Pass {
  const char* header;
  const char* function;
  const char* config;
  TangentTile TangentRow::* tile;
};

constexpr Pass kJvp{"device/sm90/tangent/jvp_kernel.cuh", "flash::flash_jvp_kernel", "JvpConfig",
                    &TangentRow::jvp};
constexpr Pass kHvpQuery{"device/sm90/tangent/hvp_query_kernel.cuh",
                         "flash::flash_hvp_query_kernel", "HvpQueryConfig", &TangentRow::hvp_query};
constexpr Pass kHvpKey{"device/sm90/tangent/hvp_key_kernel.cuh", "flash::flash_hvp_key_kernel",
                       "HvpKeyConfig", &TangentRow::hvp_key};

// A handle for each row, pass and dtype. None is precompiled.
class Kernels {
 public:
  static const Kernels& get() {
    static const Kernels& kernels = *new Kernels;
    return kernels;
  }

  const cuda::KernelHandle& at(const TangentRow& row, const Pass& pass, DType dtype) const {
    return handles_.at({&row, &pass, dtype});
  }
  std::span<const cuda::KernelHandle* const> all() const { return all_; }

 private:
  Kernels() {
    for (const TangentRow& row : kTangentRows) {
      for (const Pass* pass : {&kJvp, &kHvpQuery, &kHvpKey}) {
        for (const DType dtype : {DType::BFloat16, DType::Float16}) add(row, *pass, dtype);
      }
    }
  }

  void add(const TangentRow& row, const Pass& pass, DType dtype) {
    const auto [queries, keys, stages, own_stages] = row.*pass.tile;
    std::ostringstream config;
    config << "flash::" << pass.config << '<' << (dtype == DType::Float16 ? "Half" : "BFloat16")
           << ", Variant, flash::TangentTuning<" << row.dim << ", flash::TangentTile{" << queries
           << ", " << keys << ", " << stages << ", " << own_stages << "}>>";
    const char* variant = row.variant == VariantName::Plain  ? "variant::Plain"
                          : row.variant == VariantName::Bias ? "variant::Bias"
                                                             : "variant::Additive";
    const cuda::KernelSource source{
        pass.header, pass.function, "", configs_.emplace_back(config.str()).c_str(), variant, true};
    const auto added = handles_.try_emplace({&row, &pass, dtype}, source, cuda::KernelImage{});
    all_.push_back(&added.first->second);
  }

  std::deque<std::string> configs_;
  std::map<std::tuple<const TangentRow*, const Pass*, DType>, cuda::KernelHandle> handles_;
  std::vector<const cuda::KernelHandle*> all_;
};

DualInputs inputs_for(const Dual<Problem>& problems, const MaskSource& mask,
                      const TangentTile& tile) {
  const auto& [problem, tangents] = problems;
  const auto map_of = [&](RowTensor Problem::* tensor, int columns, int rows) {
    return DualMap{{make_tensor_map(problem.*tensor, problem.dtype, columns, rows),
                    make_tensor_map(tangents.*tensor, problem.dtype, columns, rows)}};
  };
  return {map_of(&Problem::query, problem.head_dim, tile.queries),
          map_of(&Problem::key, problem.head_dim, tile.keys),
          map_of(&Problem::value, problem.value_dim, tile.keys),
          mask,
          problem,
          tangents};
}

JvpArguments jvp_arguments(const Dual<Problem>& problems, const Dual<Outputs>& outputs,
                           const MaskSource& mask, const TangentTile& tile) {
  return {inputs_for(problems, mask, tile), outputs.primal, outputs.tangent,
          Divisor(problems.primal.group_size()), Divisor(1)};
}

template <class Arguments>
void run_pass(const TangentRow& row, const Pass& pass, Arguments& arguments, const Workload& work,
              int blocks, cuda::Context& context) {
  arguments.queue = plan_queue(work, blocks, context);
  Kernels::get()
      .at(row, pass, arguments.problem.dtype)
      .launch(&arguments, {static_cast<unsigned>(blocks)}, context);
}

template <class Arguments>
void run_over_queries(const TangentRow& row, const Pass& pass, Arguments& arguments,
                      cuda::Context& context) {
  const Workload work =
      tiles_of_queries(arguments.problem, arguments.mask, (row.*pass.tile).queries);
  run_pass(row, pass, arguments, work, count_blocks(work, 1, context.hardware), context);
}

// Every split has a float32 copy of its tile, so they may fill the chip only a few times over.
int count_splits(const Problem& problem, const TangentTile& tile, const Workload& work,
                 const Hardware& hardware) {
  const int64_t tiles = int64_t{work.batch} * work.heads * work.tiles;
  const int wanted =
      choose_splits(problem, work.tiles, tile.queries, work.uneven, hardware.multiprocessors);
  return clamp<int64_t>(4 * hardware.multiprocessors / tiles, 1, wanted);
}

void run_over_keys(const TangentRow& row, HvpKeyArguments& arguments, bool ordered,
                   cuda::Context& context) {
  const Problem& problem = arguments.problem;
  const Gradients& gradients = arguments.gradients;
  Workload work{.batch = problem.batch,
                .heads = problem.kv_heads,
                .tiles = ceil_div(problem.key_length, row.hvp_key.keys),
                .uneven = tiles_are_uneven(problem, arguments.mask),
                .unforeseen = batch_heads_differ(problem, arguments.mask),
                .heads_outermost = batch_shares_bias(problem)};
  const bool orders_mask = ordered && gradients.mask.data != nullptr;
  const int splits = orders_mask ? 1 : count_splits(problem, row.hvp_key, work, context.hardware);
  arguments.splits.count = Divisor(splits);
  work.tiles *= splits;
  int blocks = count_blocks(work, 1, context.hardware);

  // With a block for each tile of the mask's gradient, and work tiles taken in strides, one thread
  // makes all the additions to an element.
  const int batch = gradients.mask.batch_stride != 0 ? work.batch : 1;
  const int heads = gradients.mask.head_stride != 0 ? work.heads : 1;
  if (orders_mask && batch * heads < work.batch * work.heads) {
    work.uneven = work.unforeseen = false;
    work.heads_outermost = batch == work.batch;
    blocks = batch * heads * work.tiles;
  }
  if (splits == 1) return run_pass(row, kHvpKey, arguments, work, blocks, context);

  const auto [key, value] =
      cuda::split_by_keys(problem, gradients, splits, cuda::Parts::Stored, context);
  arguments.splits.key_accumulator = key.parts;
  arguments.splits.value_accumulator = value.parts;
  run_pass(row, kHvpKey, arguments, work, blocks, context);
  cuda::sum_splits({key, value}, problem.dtype, context);
}

QueryBlocks allocate_terms(const Problem& problem, int queries, cuda::Context& context) {
  QueryBlocks blocks{.queries = queries};
  blocks.per_head = problem.tiles_per_head(problem.stored_queries(), queries);
  const int64_t count =
      checked_tile_count(int64_t{problem.stored_batch()} * problem.heads * blocks.per_head);
  blocks.lse_delta = &context.allocate<QueryTerms<float>>(count * queries)->shift;
  return blocks;
}

}  // namespace
}  // namespace sdpa_ext::flash

namespace sdpa_ext::cuda {

using namespace flash;

void flash_jvp(const Dual<Problem>& problems, const Dual<Outputs>& outputs, Context& context) {
  const Problem& problem = problems.primal;
  const TangentRow& row = *find_tangent_row(problem, variant_for(problem));
  const MaskSource mask =
      prepare_mask(problem, row.variant, row.jvp.queries, context, /*transposed_too=*/false);
  JvpArguments arguments = jvp_arguments(problems, outputs, mask, row.jvp);
  run_over_queries(row, kJvp, arguments, context);
}

void flash_hvp(const Dual<Problem>& problems, const Dual<Outputs>& outputs,
               const Gradients& gradients, bool ordered, Context& context) {
  const Problem& problem = problems.primal;
  const TangentRow& row = *find_tangent_row(problem, variant_for(problem));
  const MaskSource mask = prepare_mask(problem, row.variant, row.hvp_query.queries, context);
  const QueryBlocks terms = allocate_terms(problem, row.hvp_key.queries, context);
  const auto map_of = [&](const RowTensor& rows, const TangentTile& tile) {
    return make_tensor_map(rows, problem.dtype, problem.value_dim, tile.queries);
  };
  HvpQueryArguments of_queries{jvp_arguments(problems, outputs, mask, row.hvp_query),
                               map_of(gradients.out, row.hvp_query),
                               map_of(outputs.primal.out, row.hvp_query), gradients, terms};
  run_over_queries(row, kHvpQuery, of_queries, context);

  HvpKeyArguments of_keys{
      inputs_for(problems, for_tiles_of(row.hvp_key.queries, mask), row.hvp_key),
      map_of(gradients.out, row.hvp_key), gradients, terms, Divisor(problem.group_size())};
  run_over_keys(row, of_keys, ordered, context);
}

std::span<const KernelHandle* const> tangent_kernels() { return Kernels::get().all(); }

}  // namespace sdpa_ext::cuda
