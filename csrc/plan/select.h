// Which kernel runs a problem, and why.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "device/problem/problem.h"
#include "plan/hardware.h"

namespace sdpa_ext {

constexpr int kMaxFlashHeadDim = 256;
constexpr int kMaxFloat32FlashHeadDim = 128;
constexpr int kMaxEfficientHeadDim = 512;
constexpr int kMaxLatentHeadDim = 576;
constexpr int kMaxLatentValueDim = 512;

// What the caller prefers: speed; least memory and bitwise repeatability; or speed and that. A call
// made in deterministic mode has a repeatable backward, even if the mode has ended by then.
enum class Family : uint8_t { Flash, Efficient, OrderedFlash };

constexpr Family repeatable(Family family) {
  return family == Family::Flash ? Family::OrderedFlash : family;
}

enum class Kernel : uint8_t { Flash, Efficient, Decode, Portable };
constexpr int kKernelCount = 4;

enum class Direction : uint8_t { Forward, Backward };

const char* name_of(Family);
const char* name_of(Kernel);

// The CUDA kernels that a binary holds.
struct Build {
  std::vector<int> machine_code;  // Architectures, such as 80.
  std::vector<int> ptx;
  bool flash = false;

  // From a list like "80+PTX 90a". The newest has PTX too.
  static Build of(std::string_view architectures);

  // The architecture whose code the driver would load for a GPU, or 0 if there is none.
  int image_for(const Hardware&) const;
  bool runs_on(const Hardware& hardware) const { return image_for(hardware) != 0; }
};

struct Request {
  Family family = Family::Flash;
  Direction direction = Direction::Forward;
  bool has_mod = false;
  bool batch_invariant = false;
  bool learns_mask = false;   // A backward computes its gradient.
  bool keeps_family = false;  // Flash even where efficient is faster: for tangents, and in tests.
};

struct Selection {
  Kernel kernel;
  const char* reason;
  int row = -1;  // Of the kernel's table, if its rows were compared on the way.
};

// A device that is not a CUDA GPU has a Hardware of architecture 0. Follows no pointer.
Selection select_kernel(const Problem&, const Request&, const Hardware&, const Build&);

// Whether the efficient forward keeps the promises of a flash one that the driver has refused.
inline bool efficient_can_stand_in(const Problem& problem, bool batch_invariant) {
  return !batch_invariant && problem.head_dim <= kMaxEfficientHeadDim;
}

// The kinds of kernel that PyTorch would run by itself, from slowest to fastest.
enum class StockKernel : uint8_t { Math, Efficient, Flash };

// The fastest of PyTorch's kinds that `kernel` is faster or leaner than.
StockKernel best_stock_kernel_beaten(Kernel kernel, DType, bool has_mask, const Hardware&,
                                     const Build&);

}  // namespace sdpa_ext
