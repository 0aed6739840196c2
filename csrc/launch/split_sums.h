// A backward with too few tiles to fill the chip splits each among blocks. They leave their results
// in floats, and a last kernel adds those up.
#pragma once

#include <initializer_list>

#include "device/splits/sum.h"
#include "launch/kernels.h"

namespace sdpa_ext::cuda {

// What the blocks do with their parts.
enum class Parts { Stored, AddedTo };

struct KeySums {
  SplitSum key, value;
};

// These allocate `count` parts of dQ, or of dK and dV.
SplitSum split_by_queries(const Problem&, const Gradients&, int count, Context&);
KeySums split_by_keys(const Problem&, const Gradients&, int count, Parts, Context&);

// Writes the totals of up to three. Those with no parts are passed over.
void sum_splits(std::initializer_list<SplitSum>, DType, const Context&);

}  // namespace sdpa_ext::cuda
