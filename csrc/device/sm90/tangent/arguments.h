// What the host hands to the kernels that carry tangents. They run on the forward's and the
// backward's producers, so their members have the names that those look for.
#pragma once

#include "device/problem/dual.h"
#include "device/sm90/backward/arguments.h"

namespace sdpa_ext::flash {

struct DualMap : Dual<TensorMap> {
  SDPA_HOST_DEVICE const ptx::TensorDescriptor& first() const { return primal.first(); }
};

struct DualInputs {
  DualMap query, key, value;
  MaskSource mask;
  Problem problem, tangents;
  WorkQueue queue;
};

struct JvpArguments : DualInputs {
  Outputs outputs, tangent_outputs;  // The statistics have no tangent.
  Divisor group_size;
  Divisor splits;  // Always 1.
};

// What the HVP's pass over queries leaves for its pass over keys.
template <class T>
struct QueryTerms {
  T shift, offset;         // The Log2Lse.
  T tangent_lse;           // Also the mean of the scores' tangents, under the weights.
  T delta, tangent_delta;  // rowsum(dO * O) - dLSE
};

struct HvpQueryArguments : JvpArguments {
  TensorMap grad_out, out;
  Gradients gradients;  // All but `out` and `lse` receive their tangents.
  QueryBlocks blocks;   // Of QueryTerms.
};

struct HvpKeyArguments : DualInputs {
  TensorMap grad_out;
  Gradients gradients;
  QueryBlocks blocks;
  Divisor group_size;
  Splits splits;    // Each writes its own part of a SplitSum, and none adds to another's.
  TurnWords turns;  // These two are empty.
  ProcessQueue processing;
};

}  // namespace sdpa_ext::flash
