#include "launch/user_mod.h"

#include "device/mask/listed_blocks.cuh"
#include "launch/mask_bits.h"
#include "launch/runtime.h"
#include "plan/tile_count.h"
#include "plan/variant.h"

namespace sdpa_ext::cuda {
namespace {

// One block that covers everything stands for no BlockMask.
BlockLists lists_of(const BoundMod& mod) {
  if (mod.blocks.partial.counts == nullptr) {
    return mod.masks ? BlockLists{kMaxLength, kMaxLength, 1, 1} : BlockLists{};
  }
  BlockLists lists = mod.blocks;
  lists.query_block = lesser(lists.query_block, kMaxLength);
  lists.key_block = lesser(lists.key_block, kMaxLength);
  return lists;
}

constexpr int kSide = MaskBits::kSide;

__global__ void __launch_bounds__(listed::kThreads)
    map_listed_blocks_kernel(const __grid_constant__ listed::Arguments arguments) {
  listed::write_map_row(arguments);
}

const KernelHandle kTabulateMask({"device/mask/tabulate.cuh", "listed::tabulate_mask_kernel", "",
                                  "listed::TabulateConfig<Variant>", "", false},
                                 {});

}  // namespace

UserMod::UserMod(const BoundMod& bound, const Problem& problem)
    : bound_(bound), lists_(lists_of(bound)) {
  variant_ = "variant::WithUserMod<UserMod";
  for (const int argument : {lists_.query_block, lists_.key_block, int{!problem.scale_can_wait()},
                             int{bound.exact_maximum}}) {
    variant_ += ", " + std::to_string(argument);
  }
  variant_ += ">";
}

bool UserMod::lists_differ(int64_t BlockList::Strides::* dim) const {
  return (lists_.partial.count_strides.*dim | lists_.partial.index_strides.*dim |
          lists_.full.count_strides.*dim | lists_.full.index_strides.*dim) != 0;
}

BlockMap UserMod::map_blocks(const Problem& problem, Context& context) const {
  if (!masks()) return {};
  const int batches = lists_differ(&BlockList::Strides::batch) ? problem.batch : 1;
  const int heads = lists_differ(&BlockList::Strides::head) ? problem.heads : 1;
  const unsigned rows = checked_tile_count(int64_t{batches} * heads * lists_.rows);
  uint8_t* entries = context.allocate<uint8_t>(int64_t{rows} * lists_.columns);
  launch<map_listed_blocks_kernel>({rows, listed::kThreads}, context,
                                   listed::Arguments{lists_,
                                                     bound_.masks ? kPartial : kFull,
                                                     heads,
                                                     1,
                                                     1,
                                                     {{}, lists_.rows, lists_.columns},
                                                     entries});
  const int64_t of_head = int64_t{lists_.rows} * lists_.columns;
  return {entries, batches > 1 ? heads * of_head : 0, heads > 1 ? of_head : 0, lists_.columns};
}

int UserMod::tabulated_batches(const Problem& problem) const {
  return bound_.mask_reads_batch || lists_differ(&BlockList::Strides::batch) ? problem.batch : 1;
}

bool UserMod::can_tabulate(const Problem& problem) const {
  const int64_t blocks =
      int64_t{ceil_div(problem.query_length, kSide)} * ceil_div(problem.key_length, kSide);
  const bool only_masks =
      masks() && !bound_.changes_scores && !bound_.exact_maximum && problem.scale_can_wait();
  return only_masks && lists_.query_block % kSide == 0 && lists_.key_block % kSide == 0 &&
         !bound_.mask_reads_head && !lists_differ(&BlockList::Strides::head) &&
         bits_are_cheap(problem, tabulated_batches(problem) * blocks);
}

BlockMap UserMod::tabulate(const Problem& problem, bool transposed_too, MaskBits& bits,
                           Context& context) const {
  bits = {{}, ceil_div(problem.query_length, kSide), ceil_div(problem.key_length, kSide)};
  const int batches = tabulated_batches(problem);
  const unsigned rows = checked_tile_count(int64_t{batches} * bits.rows);
  const int64_t blocks = int64_t{rows} * bits.columns;
  uint8_t* entries =
      allocate_map_and_bits(blocks, blocks, bound_.masks ? 1 + transposed_too : 0, bits, context);
  const listed::Arguments arguments{lists_,
                                    bound_.masks ? kPartial : kFull,
                                    1,
                                    lists_.query_block / kSide,
                                    lists_.key_block / kSide,
                                    bits,
                                    entries};
  if (bound_.masks) {
    context.mod = this;
    kTabulateMask.launch(&arguments, {rows}, context);
    context.mod = nullptr;
  } else {
    launch<map_listed_blocks_kernel>({rows, listed::kThreads}, context, arguments);
  }
  return {entries, batches > 1 ? blocks / batches : 0, 0, bits.columns};
}

MaskTabulation::MaskTabulation(const Problem& problem, Context& context)
    : context_(context), mod_(context.mod) {
  if (mod_ == nullptr || !mod_->can_tabulate(problem)) return;
  context.tabulated_mod = mod_;
  context.mod = nullptr;
}

MaskTabulation::~MaskTabulation() {
  context_.mod = mod_;
  context_.tabulated_mod = nullptr;
}

}  // namespace sdpa_ext::cuda
