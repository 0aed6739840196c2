#include "launch/handle.h"

#include <map>
#include <mutex>
#include <sstream>
#include <tuple>

#include "jit/compiler.h"
#include "launch/probes.h"
#include "launch/runtime.h"
#include "launch/user_mod.h"

namespace sdpa_ext::cuda {
namespace {

// Only the compiler knows how much shared memory a kernel takes. It tells us through the size of a
// device array, which can be read without a copy, and so during the capture of a graph too.
constexpr char kSizeSymbol[] = "sdpa_ext_shared_memory";
constexpr int kSizeUnit = 16;

// Loading a kernel allocates memory, which a capturing thread may do only in this mode.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&other_mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&other_mode_); }

 private:
  cudaStreamCaptureMode other_mode_ = cudaStreamCaptureModeRelaxed;
};

// The library stays loaded for the life of the process, since a graph may hold its kernel.
KernelImage load_cubin(const std::string& cubin) {
  const RelaxedCapture relaxed;
  const char* action = "loading a kernel that was compiled at run time";
  cudaLibrary_t library;
  check(cudaLibraryLoadData(&library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        action);
  cudaKernel_t kernel;
  check(cudaLibraryEnumerateKernels(&kernel, 1, library), action);
  size_t units = 0;
  check(cudaLibraryGetGlobal(nullptr, &units, library, kSizeSymbol), action);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), action);
  return {kernel, attributes.maxThreadsPerBlock, static_cast<int>(units * kSizeUnit)};
}

// Past 48 KB, shared memory must be asked for, once on each device.
void allow_shared_memory(const LoadedKernel& kernel) {
  int device = 0;
  check(cudaGetDevice(&device), "finding the current device");
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (kernel.ready_devices.load() & bit) return;
  check(cudaFuncSetAttribute(kernel.image.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             kernel.image.shared_memory),
        "reserving shared memory");
  kernel.ready_devices |= bit;
}

}  // namespace

jit::Source KernelHandle::source_for(int architecture, const UserMod* mod) const {
  std::ostringstream text;
  text << "#include \"" << source_.header << "\"\n";
  if (mod != nullptr) text << "#include \"device/score/user_mods.cuh\"\n" << *mod->bound().source;
  text << "namespace sdpa_ext {\n"
       << source_.declarations << "\n"
       << "using Variant = " << (mod != nullptr ? mod->variant() : source_.variant) << ";\n"
       << "using Chosen = " << source_.config << ";\n"
       << "template __global__ void " << source_.function << "<Chosen>(\n"
       << "    const __grid_constant__ Chosen::Arguments, const __grid_constant__ Chosen::User);\n"
       << "extern \"C\" { __device__ char " << kSizeSymbol << "[ceil_div(Chosen::shared_bytes(), "
       << kSizeUnit << ")]; }\n"
       << "}\n";
  return {text.str(), std::to_string(architecture) + (source_.needs_hopper ? "a" : "")};
}

const LoadedKernel& KernelHandle::load(const Context& context) const {
  const UserMod* mod = context.mod;
  const bool is_built = precompiled_.image.function != nullptr;
  if (mod == nullptr && is_built && !probes.compile_at_run_time) return precompiled_;

  struct Entry {
    std::mutex mutex;  // Held while it compiles, so that other kernels need not wait.
    std::string cubin;
    LoadedKernel kernel;
  };
  static std::mutex mutex;
  using Key = std::tuple<const KernelHandle*, int, const std::string*, std::string>;
  static auto& entries = *new std::map<Key, Entry>;
  const int architecture = context.hardware.architecture;
  std::unique_lock lock(mutex);
  Entry& entry =
      entries[mod != nullptr ? Key{this, architecture, mod->bound().source, mod->variant()}
                             : Key{this, architecture, nullptr, {}}];
  lock.unlock();

  const std::lock_guard compiling(entry.mutex);
  if (entry.kernel.image.function == nullptr) {
    jit::Binary binary = jit::compile(source_for(architecture, mod));
    entry.cubin = std::move(binary.cubin);
    entry.kernel.spilled_bytes = binary.spilled_bytes;
    entry.kernel.image = load_cubin(entry.cubin);
  }
  return entry.kernel;
}

void KernelHandle::launch(const void* arguments, Grid2D grid, const Context& context,
                          LaunchOrder order) const {
  const LoadedKernel& kernel = load(context);
  allow_shared_memory(kernel);
  const int64_t no_user = 0;
  const void* parameters[] = {
      arguments, context.mod != nullptr ? context.mod->bound().words.data() : &no_user};
  const KernelImage& image = kernel.image;
  enqueue(image.function, {dim3(grid.x, grid.y), image.threads, order, image.shared_memory},
          context, parameters);
}

}  // namespace sdpa_ext::cuda
