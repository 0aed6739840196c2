// The decoding kernel's entry point.
#include "launch/merge.h"
#include "launch/probes.h"
#include "launch/rows.h"
#include "plan/decode_plan.h"

namespace sdpa_ext::cuda {

void decode_forward(const Problem& problem, const Outputs& outputs, Context& context) {
  const DecodePlan plan =
      plan_decode(problem, context.hardware, probes.forward_rows(context.selected_row));
  const DecodeArguments arguments{problem, outputs, plan, DecodeGrid(problem, plan),
                                  allocate_split_results(problem, plan.splits, context)};
  decode_rows()[plan.row]
      .kernel(problem.dtype, problem.is_paged())
      .launch(&arguments, {static_cast<unsigned>(plan.blocks())}, context);
  merge_splits(problem, outputs, arguments.splits, context);
}

}  // namespace sdpa_ext::cuda
