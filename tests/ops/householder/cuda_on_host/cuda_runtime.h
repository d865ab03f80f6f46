// The subset of CUDA that runs the kernels' source on the host. Blocks run sequentially. A block's
// threads are fibers, which ThreadSanitizer treats as threads that only __syncthreads() orders.
#pragma once

#include <sanitizer/asan_interface.h>
#include <sanitizer/tsan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(threads)

struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorLaunchFailure };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = void*;
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline dim3 threadIdx, blockIdx;
float4 shared_memory[99 * 1024 / sizeof(float4)];  // the least that a GPU from sm_80 on gives a block

template <class T>
T __ldg(const T* address) {
  return *address;
}
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }

#ifdef __SANITIZE_THREAD__
#define IF_TSAN(statement) statement
#else
#define IF_TSAN(statement)
#endif
// The scheduler's own state passes between the fibers with no ordering that the kernels could depend on.
#define SCHEDULER __attribute__((no_sanitize("thread"), noinline)) inline

namespace host {

constexpr unsigned kBlockSize = 128;
inline bool reverse_order = false;  // of blocks and threads: a result that depends on it has a race
inline int dropped_barrier = -1;    // fault injection: the index of the barrier that each block skips
inline int launch_count = 0;
inline std::map<const void*, size_t> shared_limits;

struct Fiber {
  ucontext_t context;
  void* sanitizer_state;
  int barriers, waiting_on_line;  // line 0 is the kernel's end
  char stack[32 * 1024];
};
inline Fiber scheduler, threads[kBlockSize];
inline std::function<void()> kernel_call;
// The addresses that a fiber releases before a barrier and acquires after it. They alternate: with one, a
// fiber that resumes late would acquire another's writes from after the barrier, which would hide races.
inline uint64_t orderings[2];
inline unsigned phase;

SCHEDULER void switch_fiber(Fiber& from, Fiber& to) {
  IF_TSAN(__tsan_switch_to_fiber(to.sanitizer_state, __tsan_switch_to_fiber_no_sync));
  swapcontext(&from.context, &to.context);
}

SCHEDULER void wait_on_line(int line) {
  Fiber& self = threads[threadIdx.x];
  if (line != 0 && self.barriers++ == dropped_barrier) return;
  self.waiting_on_line = line;
  IF_TSAN(__tsan_release(&orderings[(phase + 1) % 2]));
  switch_fiber(self, scheduler);
  IF_TSAN(__tsan_acquire(&orderings[phase % 2]));
}

SCHEDULER void thread_main() {
  IF_TSAN(__tsan_acquire(&orderings[phase % 2]));
  for (;; wait_on_line(0)) {
    threads[threadIdx.x].barriers = 0;
    kernel_call();
  }
}

SCHEDULER void create_threads() {
  IF_TSAN(scheduler.sanitizer_state = __tsan_get_current_fiber());
  for (Fiber& thread : threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {.ss_sp = thread.stack, .ss_size = sizeof thread.stack};
    makecontext(&thread.context, thread_main, 0);
    IF_TSAN(thread.sanitizer_state = __tsan_create_fiber(0));
  }
}

// Runs the threads from barrier to barrier. Returns false if they wait at different barriers.
SCHEDULER bool run_block() {
  if (phase == 0) create_threads();
  IF_TSAN(__tsan_release(&orderings[phase % 2]));
  do {
    for (unsigned step = 0; step < kBlockSize; ++step) {
      threadIdx.x = reverse_order ? kBlockSize - 1 - step : step;
      switch_fiber(scheduler, threads[threadIdx.x]);
    }
    ++phase;
    for (const Fiber& thread : threads)
      if (thread.waiting_on_line != threads[0].waiting_on_line) return false;
  } while (threads[0].waiting_on_line != 0);
  IF_TSAN(__tsan_acquire(&orderings[phase % 2]));
  return true;
}

}  // namespace host

#define __syncthreads() host::wait_on_line(__LINE__)

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  host::shared_limits[reinterpret_cast<const void*>(kernel)] = bytes;
  return size_t(bytes) <= sizeof shared_memory ? cudaSuccess : cudaErrorInvalidConfiguration;
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel* kernel, Arguments... arguments) {
  const dim3 grid = config->gridDim;
  const uint64_t blocks = uint64_t{grid.x} * grid.y * grid.z;
  const size_t bytes = config->dynamicSmemBytes;
  const size_t opted_in = host::shared_limits[reinterpret_cast<const void*>(kernel)];
  const bool grid_fits = blocks > 0 && grid.y <= 65535 && grid.z <= 65535;
  if (!grid_fits || config->blockDim.x != host::kBlockSize || bytes > std::max(opted_in, 48 * 1024ul))
    return cudaErrorInvalidConfiguration;
  ++host::launch_count;
  ASAN_POISON_MEMORY_REGION(shared_memory, sizeof shared_memory);
  ASAN_UNPOISON_MEMORY_REGION(shared_memory, bytes);
  host::kernel_call = [&] { kernel(arguments...); };
  for (uint64_t step = 0; step < blocks; ++step) {
    const uint64_t block = host::reverse_order ? blocks - 1 - step : step;
    blockIdx = dim3(block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y);
    std::memset(shared_memory, 0xFF, bytes);  // NaN
    if (!host::run_block()) return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}
