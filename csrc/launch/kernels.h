// The entry points of the CUDA kernels. Each enqueues its work and returns without synchronising;
// a CUDA failure is thrown as std::runtime_error. The device must be current.
#pragma once

#include <cstddef>
#include <stdexcept>

#include "device/mask/bits.h"
#include "device/problem/dual.h"
#include "device/problem/problem.h"
#include "plan/hardware.h"

struct CUstream_st;

namespace sdpa_ext::cuda {

class UserMod;

// Where a call runs, and where its scratch memory comes from.
class Context {
 public:
  Context(CUstream_st* stream, const Hardware& hardware) : stream(stream), hardware(hardware) {}
  virtual ~Context() = default;

  // Uninitialised, aligned to 256 bytes, and valid for all work enqueued while the context lives.
  virtual void* allocate_bytes(size_t bytes) = 0;

  template <class T>
  T* allocate(size_t count) {
    return static_cast<T*>(allocate_bytes(count * sizeof(T)));
  }

  CUstream_st* const stream;
  const Hardware hardware;
  const UserMod* mod = nullptr;               // With one, the kernels are compiled at run time.
  const UserMod* tabulated_mod = nullptr;     // Its mask reaches the flash kernels as bits.
  bool batch_invariant = false;               // Only the flash forward honours it.
  bool spares_memory = false;                 // The efficient family was asked for.
  int selected_row = -1;                      // Selection::row, which spares a second choice.
  mutable bool ends_with_own_kernel = false;  // Of the stream, so far in this call.
};

// Thrown by the flash entry points, which may have written part of their results by then.
struct FlashRefused : std::runtime_error {
  using std::runtime_error::runtime_error;
};
struct TensorMapRefused : FlashRefused {
  using FlashRefused::FlashRefused;
};

// sm_90a; float16 and bfloat16; head dims up to 256, and latent attention's forward. The backward
// repeats bit for bit only if `ordered`.
void flash_forward(const Problem&, const Outputs&, Context&);
void flash_backward(const Problem&, const Outputs&, const Gradients&, bool ordered, Context&);

// The same with tangents, for the problems that plan/tangent_plan.h admits. Compiled at run time.
// The HVP reads the JVP's results, and writes the gradients' tangents in their place. The mask's
// must start as zeros, and be float32 if it is broadcast; only `ordered` fixes the order of its
// sum.
void flash_jvp(const Dual<Problem>&, const Dual<Outputs>&, Context&);
void flash_hvp(const Dual<Problem>&, const Dual<Outputs>&, const Gradients&, bool ordered,
               Context&);

// sm_80 and newer; float32 too; head dims up to 512. Unless `ordered`, a large shared mask's
// gradient may not repeat bit for bit.
void efficient_forward(const Problem&, const Outputs&, Context&);
void efficient_backward(const Problem&, const Outputs&, const Gradients&, bool ordered, Context&);
// The part of that backward which writes the mask's gradient.
void efficient_mask_gradient(const Problem&, const BlockMap&, const Outputs&, const Gradients&,
                             Context&);

// A forward for few queries, sm_80 and newer. Either family's backward follows it.
void decode_forward(const Problem&, const Outputs&, Context&);

// Which blocks the problem's mask or the context's mod hides. A mask is scanned where that can pay
// for itself.
BlockMap map_blocks(const Problem&, Context&);
// The same for a bool mask, which is always scanned, with the bits of its partial blocks.
BlockMap map_bool_mask(const Problem&, bool transposed_too, MaskBits&, Context&);

// The rows of a ragged batch that no sequence covers get the results of a query that sees nothing,
// or gradients of zero. Call these before the attention kernel: where offsets decrease, they may
// also clear rows that a sequence does cover. The flash forward sees to that itself.
void clear_uncovered_rows(const Problem&, const Outputs&, Context&);
void clear_uncovered_rows(const Problem&, const Gradients&, Context&);

}  // namespace sdpa_ext::cuda
