// From a checked call of any rank and broadcasting to the 4-D operands that kernels take, and back
// for the results. An ordinary 4-D call passes through without a single operation.
#pragma once

#include <string>
#include <vector>

#include "portable/attention.h"
#include "torch/arguments.h"

namespace sdpa_ext {

// Collects, for `explain`, the copies that a call makes. Null in a real call.
using CopyLog = std::vector<std::string>;

inline void note_copy(CopyLog* log, const char* name, const char* cause) {
  if (log != nullptr) log->push_back(std::string(name) + ": " + cause);
}

DType dtype_of(at::ScalarType dtype);

// Sizes and options, with no pointer set. Raises if a size is past the limits.
Problem problem_of(const Call&, const Shape&);

// Whether one stride spans the mask's batch dims. Otherwise flattening them would expand it to
// the size of the scores, and the call must run as slices along its first dim.
bool mask_flattens(const Tensor& mask, const Shape&);
Call slice_of(const Call&, const Shape&, int64_t index);
Tangents slice_of(const Tangents&, const Shape&, int64_t index);
// A tensor that would have `full_rank` dims if it left none out.
Tensor slice_of(const Tensor& tensor, int64_t full_rank, int64_t index);

// The call must have a query, and a mask that flattens.
Operands normalize(const Call&, const Shape&, const Problem&, CopyLog* log = nullptr);
// Likewise for the inputs' tangents, as the portable kernel takes them.
Tangents normalize(const Tangents&, const Operands&, const Shape&);

// For the portable kernel, which reads no pages.
Operands with_pages_gathered(Operands);

// A tensor shaped like the call's output, as the operands are. A view where strides allow.
Tensor flatten_rows(const Tensor& tensor, const Shape&);

// Where a kernel writes a result: the result's own memory if a view can give it the sizes that the
// kernel works with, or else a temporary.
class Destination {
 public:
  Destination(const Tensor& result, const Shape& shape, c10::IntArrayRef sizes);

  const Tensor& tensor() const { return tensor_; }

  // Brings a temporary to the result, summed over whatever normalisation broadcast or repeated.
  void finish() const;

 private:
  const Tensor& result_;
  const Shape& shape_;
  Tensor tensor_;
  bool temporary_ = false;
};

}  // namespace sdpa_ext
