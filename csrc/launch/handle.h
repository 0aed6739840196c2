// An attention kernel that can be launched: precompiled, or compiled when it is first needed.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "jit/compiler.h"
#include "launch/image.h"

namespace sdpa_ext::cuda {

class Context;
class UserMod;

// An early kernel may start while the same call's kernel before it still runs (programmatic
// dependent launch). It must call ptx::wait_for_previous_kernel before it touches what that one
// writes, and before it ends. A call's first kernel starts in order, so its inputs are always
// ready.
enum class LaunchOrder { InOrder, Early };

struct Grid2D {
  unsigned x;
  unsigned y = 1;
};

// A kernel's C++, in pieces. The build writes the precompiled instance from the same ones.
struct KernelSource {
  const char* header;
  const char* function;      // A template of one Config, which takes its Arguments and its User.
  const char* declarations;  // That `config` needs.
  const char* config;        // A type, in terms of `Variant`.
  const char* variant;
  bool needs_hopper;
};

struct LoadedKernel {
  KernelImage image;
  int spilled_bytes = 0;  // Known for a kernel that was compiled at run time.
  mutable std::atomic<uint64_t> ready_devices{0};
};

class KernelHandle {
 public:
  // `precompiled` has no function if the build holds none.
  KernelHandle(KernelSource source, KernelImage precompiled)
      : source_(source), precompiled_{precompiled} {}

  // `arguments` points to the Config's Arguments.
  void launch(const void* arguments, Grid2D, const Context&,
              LaunchOrder = LaunchOrder::InOrder) const;

  // What NVRTC is given.
  jit::Source source_for(int architecture, const UserMod* = nullptr) const;

  // What the context's mod makes the kernel spill. This compiles it.
  int spilled_bytes(const Context& context) const { return load(context).spilled_bytes; }

 private:
  const LoadedKernel& load(const Context&) const;

  KernelSource source_;
  LoadedKernel precompiled_;
};

}  // namespace sdpa_ext::cuda
