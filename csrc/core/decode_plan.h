// Which problems the decoding kernel serves.
#pragma once

#include "core/hardware.h"
#include "core/problem.h"

namespace sdpa_ext {

// Looks at sizes, dtype and which options are present, and follows no pointer.
inline bool decode_serves(const Problem&, const Hardware&) { return false; }

}  // namespace sdpa_ext
