// A mod program as C++ for the CUDA kernels, to be compiled after device/score/mod_operations.cuh:
//
//   struct UserMod {
//     static constexpr bool kChangesScores, kMasks, kHasCapturedGradients, kHasUnitDerivative;
//     static constexpr bool kHasShortGradients;  // One load, and a few statements.
//     int64_t words[N];
//     float score(float s, int b, int h, int q, int k) const;       // s is already scaled.
//     float derivative(float s, int b, int h, int q, int k) const;  // Of the score, by s.
//     bool visible(int b, int h, int q, int k) const;
//     // Calls add(float* address, float addend) for each load whose tensor needs a gradient.
//     template <class Add>
//     void captured_gradients(float s, float grad, int b, int h, int q, int k, Add add) const;
//   };
//
// Any position is safe to ask about, but where a key is hidden or past the lengths, `score` and
// `derivative` may be infinite or NaN. A `grad` of 0 always adds 0.
//
// The source is made of this file's words and of numbers; none of the program's text reaches it.
#pragma once

#include <string>

#include "jit/specialization.h"

namespace sdpa_ext::jit {

// What one of UserMod::words holds. All that depends on the call alone is worked out on the host.
struct Word {
  enum class Kind : uint8_t {
    // Of a value that is known before the launch. The last four are for a divisor.
    Integer,
    Real,
    Reciprocal,
    Multiplier32,
    Multiplier64,
    Shift,
    // Of a captured tensor.
    Data,
    Gradient,
    Size,
    LastIndex,
    Stride,
  };

  Kind kind;
  int subject;  // The value or the tensor.
  int dim = 0;
  bool operator==(const Word&) const = default;
};

struct EmittedMod {
  std::string source;
  std::vector<Word> words;
  bool has_captured_gradients = false;
  bool mask_reads_batch = false;
  bool mask_reads_head = false;
};

EmittedMod emit(const ModProgram&, const Specialization&);

}  // namespace sdpa_ext::jit
