// The compiled variants of each kernel, and what they do to a tile's scores.
#pragma once

#include "core/tuning.h"
#include "cuda/tile/scores.cuh"

namespace sdpa_ext::flash {

// Windows, key lengths, ragged batches and sinks cost a main loop nothing, so all variants serve
// them. The others each add to the one before.
template <VariantName kName>
struct VariantTraits {
  // A pipelined mask in the query's dtype.
  static constexpr bool kMask = kName >= VariantName::Bias;
  // A branch round dropout would cost registers even when it is not taken.
  static constexpr bool kDropout = kName >= VariantName::Dropout;
  // Softcap, ALiBi, a scale that is not positive, and a mask of any dtype and layout.
  static constexpr bool kEverything = kName == VariantName::General;

  SDPA_DEVICE static bool drops(const Problem& problem) {
    return kEverything ? problem.has_dropout() : kDropout;
  }
};

struct Plain : VariantTraits<VariantName::Plain> {};
struct Bias : VariantTraits<VariantName::Bias> {};
struct Dropout : VariantTraits<VariantName::Dropout> {};
struct General : VariantTraits<VariantName::General> {};

// kCount buffers that take no room when the count is 0.
template <class T, int kCount>
struct Stages {
  T stages[kCount];
  SDPA_DEVICE T& operator[](uint32_t item) { return stages[item % kCount]; }
};

template <class T>
struct Stages<T, 0> {};

// What the general variant adds to scaled and capped scores, but for a pipelined mask.
template <class Element, int kColumns, bool kTransposed>
SDPA_DEVICE void add_unpipelined_terms(tile::Fragment<kColumns>& scores,
                                       tile::Placement<kTransposed> place, const Problem& problem,
                                       const Sequence& sequence, int batch, int head,
                                       bool reads_mask) {
  if (problem.alibi_slopes != nullptr) {
    tile::add_alibi(scores, place, problem.alibi_slopes[head], sequence.diagonal);
  }
  if (reads_mask) tile::add_mask<Element>(scores, place, problem.mask, sequence, batch, head);
}

}  // namespace sdpa_ext::flash
