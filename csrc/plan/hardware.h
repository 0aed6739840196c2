// What kernel selection and launch planning need to know about a GPU.
#pragma once

namespace sdpa_ext {

struct Hardware {
  int architecture = 0;  // 90 for compute capability 9.0.
  int multiprocessors = 0;
  int shared_memory = 0;  // The most that one block may ask for, in bytes.
  int l2_cache = 0;       // Bytes.
  int image = 0;          // The architecture that the code which runs on it was compiled for.

  bool operator==(const Hardware&) const = default;
};

}  // namespace sdpa_ext
