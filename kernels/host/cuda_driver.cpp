// Stands in for the CUDA driver, cuBLAS and cuRAND, so that the real Rust glue drives the real
// rope.cu without a GPU. Device memory is host memory, and a launch runs its threads in turn.
//
// Like the real driver, it refuses a launch beyond the limits, and a wait or a host copy while a
// graph is being captured. Candle's own kernels are not here, so tests upload their inputs.
#include <dlfcn.h>

#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <string>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__

struct Index {
  unsigned x;
};
static thread_local Index threadIdx, blockIdx, blockDim;
static float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
static unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }

#include "../rope.cu"

float F16::widen(u16 bits) { return std::bit_cast<_Float16>(bits); }
u16 F16::narrow(float value) { return std::bit_cast<u16>(_Float16(value)); }

namespace {

enum Status { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_FOUND = 500, WHILE_CAPTURING = 900 };

struct Kernel {
  void* entry;
  bool makes_rows;
};

using Graph = std::vector<std::function<void()>>;
thread_local Graph* capture;
thread_local void* current_context;
int any_handle;

// Copies the arguments now, as the driver does, and returns what one thread runs.
std::function<void()> bind(const Kernel& kernel, void** arguments) {
  const auto pointer = [&](int i) { return *static_cast<void**>(arguments[i]); };
  if (kernel.makes_rows) {
    using Entry = void (*)(void*, void*, RowsLaunch);
    return std::bind(Entry(kernel.entry), pointer(0), pointer(1),
                     *static_cast<RowsLaunch*>(arguments[2]));
  }
  using Entry = void (*)(void*, void*, void*, void*, void*, Launch);
  return std::bind(Entry(kernel.entry), pointer(0), pointer(1), pointer(2), pointer(3), pointer(4),
                   *static_cast<Launch*>(arguments[5]));
}

Status enqueue(std::function<void()> work) {
  capture ? capture->push_back(work) : work();
  return OK;
}

Status host_copy(void* to, const void* from, size_t bytes) {
  if (capture) return WHILE_CAPTURING;
  if (bytes) memcpy(to, from, bytes);
  return OK;
}

}  // namespace

#define SUCCEEDS(name) \
  Status name() { return OK; }
#define WAITS(name) \
  Status name() { return capture ? WHILE_CAPTURING : OK; }
#define CREATES(name) \
  Status name(void** handle) { return *handle = &any_handle, OK; }

extern "C" {

SUCCEEDS(cuInit)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuGraphDestroy)
SUCCEEDS(cuGraphExecDestroy)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(curandSetStream)
SUCCEEDS(curandSetPseudoRandomGeneratorSeed)
SUCCEEDS(curandDestroyGenerator)
WAITS(cuCtxSynchronize)
WAITS(cuStreamSynchronize)
WAITS(cuEventSynchronize)
CREATES(cuDevicePrimaryCtxRetain)
CREATES(cuStreamCreate)
CREATES(cuEventCreate)
CREATES(cublasCreate_v2)
CREATES(curandCreateGenerator)

Status cuDeviceGet(int* device) { return *device = 0, OK; }
Status cuCtxGetCurrent(void** context) { return *context = current_context, OK; }
Status cuCtxSetCurrent(void* context) { return current_context = context, OK; }
Status cuGetErrorName(int, const char** text) { return *text = "refused by the host driver", OK; }
Status cuGetErrorString(int status, const char** text) { return cuGetErrorName(status, text); }

// An sm_90 that has every other feature.
Status cuDeviceGetAttribute(int* value, int attribute) {
  enum { MAJOR = 75, MINOR = 76 };
  *value = attribute == MAJOR ? 9 : attribute == MINOR ? 0 : 1;
  return OK;
}

// Exactly the bytes asked for, so that the sanitizer sees an overrun, and full of NaN.
Status cuMemAllocAsync(void** memory, size_t bytes) {
  if (posix_memalign(memory, 256, bytes)) return OUT_OF_MEMORY;
  memset(*memory, 0xff, bytes);
  return OK;
}

// What a graph allocates must outlive its replays.
Status cuMemFreeAsync(void* memory) {
  if (!capture) free(memory);
  return OK;
}

Status cuMemsetD8Async(void* to, unsigned char value, size_t bytes) {
  return enqueue([=] { memset(to, value, bytes); });
}

Status cuMemcpyDtoDAsync_v2(void* to, void* from, size_t bytes) {
  return enqueue([=] { memcpy(to, from, bytes); });
}

Status cuMemcpyHtoDAsync_v2(void* to, void* from, size_t bytes) { return host_copy(to, from, bytes); }
Status cuMemcpyDtoHAsync_v2(void* to, void* from, size_t bytes) { return host_copy(to, from, bytes); }

Status cuModuleLoadData(std::string** module, const char* ptx) {
  return *module = new std::string(ptx), OK;
}

// The kernel must be in what NVRTC made as well as in this library.
Status cuModuleGetFunction(Kernel** kernel, const std::string* module, const char* name) {
  void* entry = dlsym(RTLD_DEFAULT, name);
  if (!entry || module->find(std::string(".entry ") + name + "(") == std::string::npos) {
    return NOT_FOUND;
  }
  return *kernel = new Kernel{entry, strstr(name, "rows") != nullptr}, OK;
}

Status cuLaunchKernel(const Kernel* kernel, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                      unsigned threads, unsigned threads_y, unsigned threads_z, unsigned, void*,
                      void** arguments) {
  const bool is_a_line = blocks_y == 1 && blocks_z == 1 && threads_y == 1 && threads_z == 1;
  if (!is_a_line || blocks == 0 || blocks > 0x7fffffff || threads == 0 || threads > 1024) {
    return INVALID_VALUE;
  }
  return enqueue([=, run_thread = bind(*kernel, arguments)] {
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) run_thread();
    }
  });
}

Status cuStreamBeginCapture_v2() { return capture = new Graph, OK; }
Status cuStreamIsCapturing(void*, int* active) { return *active = capture != nullptr, OK; }
Status cuStreamEndCapture(void*, Graph** graph) { return *graph = capture, capture = nullptr, OK; }
Status cuGraphInstantiateWithFlags(Graph** runnable, Graph* graph) { return *runnable = graph, OK; }
Status cuGraphGetNodes(Graph* graph, void*, size_t* count) { return *count = graph->size(), OK; }

Status cuGraphLaunch(Graph* graph) {
  for (const auto& work : *graph) work();
  return OK;
}

}  // extern "C"
