// What blocks leave to be added up, when they share the rows of a gradient.
#pragma once

#include "device/problem/problem.h"

namespace sdpa_ext {

// A (batch, heads, rows, columns) gradient, and its parts in float32. Part p of head h is their
// head h * count + p.
struct SplitSum {
  RowTensor parts, total;
  int count;
  int batch, heads, rows, columns;
};

}  // namespace sdpa_ext
