// What a call with a user's mod adds to a launch.
#pragma once

#include <string>

#include "device/mask/bits.h"
#include "jit/bound_mod.h"
#include "launch/kernels.h"

namespace sdpa_ext::cuda {

class UserMod {
 public:
  UserMod(const BoundMod&, const Problem&);

  const BoundMod& bound() const { return bound_; }
  // The C++ type of the kernels' variant, once `bound().source` has defined the mod.
  const std::string& variant() const { return variant_; }

  // In the BlockMask's own blocks.
  BlockMap map_blocks(const Problem&, Context&) const;

  // Whether it is a mask alone, which all heads share and which can be kept as MaskBits.
  bool can_tabulate(const Problem&) const;
  BlockMap tabulate(const Problem&, bool transposed_too, MaskBits&, Context&) const;

 private:
  bool masks() const { return lists_.query_block > 0; }
  bool lists_differ(int64_t BlockList::Strides::* dim) const;
  int tabulated_batches(const Problem&) const;

  const BoundMod& bound_;
  BlockLists lists_;
  std::string variant_;
};

// While it lives, a mod that can be tabulated is the context's `tabulated_mod` and not its `mod`,
// so the precompiled flash kernels run.
class MaskTabulation {
 public:
  MaskTabulation(const Problem&, Context&);
  ~MaskTabulation();

 private:
  Context& context_;
  const UserMod* const mod_;
};

}  // namespace sdpa_ext::cuda
