// A quantity beside its tangent: how fast it changes as the inputs move in some direction.
#pragma once

namespace sdpa_ext {

// A Dual<Problem>'s tangent is the same problem, with the tangents of the query, key, value, mask
// and sinks in their places. The last two may be absent, which stands for zeros.
template <class T>
struct Dual {
  T primal, tangent;
};

}  // namespace sdpa_ext
