// A mock of the CUDA driver, cuBLAS and cuRAND, so that the real Rust glue drives the real
// rope.cu without a GPU. Device memory is host memory, and a launch runs its threads in turn.
//
// Like the real driver, it refuses a launch beyond the limits, and a wait or a copy to the host
// while a graph is being captured. It also refuses queries then, which shows that a launch makes
// none. It stops at a table that one thread's stream reads before another's has finished it.
// Candle's own kernels are not here, so tests upload their inputs.
//
// It is an sm_90, or what MOCK_GPU says. Its driver is older than the toolkit, and so takes only
// machine code. An sm_990 is a GPU that NVRTC does not know, and takes only PTX.
#include <dlfcn.h>
#include <elf.h>

#include <atomic>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "grid.h"
#include "nvrtc.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define blockIdx Grid::running->block
#define gridDim Grid::running->blocks
#define threadIdx Grid::running->member()
#define blockDim Grid::running->members

template <class Real>
static Real __shfl_xor_sync(unsigned mask, Real value, unsigned distance) {
  return Real(Grid::running->exchange(value, distance, mask));
}
static double __longlong_as_double(long long bits) { return std::bit_cast<double>(bits); }
static float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
static unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }

#include "headers.h"
// The entry points.
#include "../rope.cu"

float F16::widen(u16 bits) { return std::bit_cast<_Float16>(bits); }
void F16::narrow(float a, float b, u16& first, u16& second) {
  first = std::bit_cast<u16>(_Float16(a));
  second = std::bit_cast<u16>(_Float16(b));
}

namespace {

enum Status {
  OK,
  INVALID_VALUE,
  OUT_OF_MEMORY,
  NO_BINARY_FOR_GPU = 209,
  UNSUPPORTED_PTX_VERSION = 222,
  NOT_FOUND = 500,
  WHILE_CAPTURING = 900
};

int architecture() {
  const char* stated = getenv("MOCK_GPU");
  return stated ? atoi(stated) : 90;
}

bool is_future_gpu() { return architecture() == 990; }

struct Kernel {
  void* entry;
  std::string name;
};

using Graph = std::vector<std::function<void()>>;
thread_local Graph* capture;
std::atomic<int> captures_in_any_thread;
thread_local void* current_context;
int any_handle;

template <class First, class Second>
std::function<void()> bind_two(void* entry, void** arguments) {
  return std::bind(reinterpret_cast<void (*)(First, Second)>(entry),
                   *static_cast<First*>(arguments[0]), *static_cast<Second*>(arguments[1]));
}

// Copies the arguments now, as the driver does, and returns what one thread runs.
std::function<void()> bind(const Kernel& kernel, void** arguments) {
  if (kernel.name.starts_with("rope_table")) {
    return bind_two<TableLaunch, TableBuffers>(kernel.entry, arguments);
  }
  if (kernel.name.starts_with("rope_wide")) {
    return bind_two<Launch<u64>, Buffers>(kernel.entry, arguments);
  }
  return bind_two<Launch<u32>, Buffers>(kernel.entry, arguments);
}

// Work runs as soon as it is launched, which would hide a race. So a table that a thread fills on a
// stream of its own counts as unfinished until that thread waits.
std::mutex tables_mutex;
std::map<const void*, std::thread::id> unfinished_tables;

void check_order(const Kernel& kernel, const void* stream, const void* buffers) {
  const auto per_thread_stream = reinterpret_cast<void*>(2);
  if (stream != per_thread_stream) return;
  const void* table = *static_cast<void* const*>(buffers);
  std::lock_guard lock(tables_mutex);
  if (kernel.name.starts_with("rope_table")) {
    unfinished_tables[table] = std::this_thread::get_id();
  } else if (auto found = unfinished_tables.find(table); found != unfinished_tables.end()) {
    require(found->second == std::this_thread::get_id(), "a race: another stream fills the table");
  }
}

Status enqueue(std::function<void()> work) {
  capture ? capture->push_back(work) : work();
  return OK;
}

Status copy(void* to, const void* from, size_t bytes) {
  return bytes ? enqueue([=] { memcpy(to, from, bytes); }) : OK;
}

}  // namespace

#define SUCCEEDS(name) \
  Status name() { return OK; }
#define WAITS(name) \
  Status name() { return capture ? WHILE_CAPTURING : OK; }
#define WAITS_FOR_EVERY_STREAM(name) \
  Status name() { return captures_in_any_thread ? WHILE_CAPTURING : OK; }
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
SUCCEEDS(curandSetStream)
SUCCEEDS(curandSetPseudoRandomGeneratorSeed)
SUCCEEDS(curandDestroyGenerator)
WAITS(cuEventSynchronize)
WAITS_FOR_EVERY_STREAM(cuCtxSynchronize)
WAITS_FOR_EVERY_STREAM(cublasDestroy_v2)
CREATES(cuDevicePrimaryCtxRetain)
CREATES(cuStreamCreate)
CREATES(cuEventCreate)
CREATES(cublasCreate_v2)
CREATES(curandCreateGenerator)

Status cuStreamSynchronize() {
  if (capture) return WHILE_CAPTURING;
  std::lock_guard lock(tables_mutex);
  std::erase_if(unfinished_tables, [](const auto& table) {
    return table.second == std::this_thread::get_id();
  });
  return OK;
}

Status cuDeviceGet(int* device) { return *device = 0, OK; }
Status cuCtxGetCurrent(void** context) { return *context = current_context, OK; }
Status cuCtxSetCurrent(void* context) { return current_context = context, OK; }
Status cuGetErrorName(int, const char** text) { return *text = "refused by the host driver", OK; }
Status cuGetErrorString(int status, const char** text) { return cuGetErrorName(status, text); }

// It has every other feature.
Status cuDeviceGetAttribute(int* value, int attribute) {
  enum { MAJOR = 75, MINOR = 76 };
  *value = attribute == MAJOR ? architecture() / 10 : attribute == MINOR ? architecture() % 10 : 1;
  return capture ? WHILE_CAPTURING : OK;
}

// Exactly the bytes asked for, so that the sanitizer sees an overrun, and full of NaN.
Status cuMemAllocAsync(void** memory, size_t bytes) {
  if (posix_memalign(memory, 256, bytes)) return OUT_OF_MEMORY;
  memset(*memory, 0xff, bytes);
  return OK;
}

// What a graph allocates must outlive its replays.
Status cuMemFreeAsync(void* memory) {
  std::lock_guard lock(tables_mutex);
  unfinished_tables.erase(memory);
  if (!capture) free(memory);
  return OK;
}

Status cuMemsetD8Async(void* to, unsigned char value, size_t bytes) {
  return enqueue([=] { memset(to, value, bytes); });
}

// A graph keeps the address that it copies from, and not the bytes, even if it is the host's.
Status cuMemcpyDtoDAsync_v2(void* to, void* from, size_t bytes) { return copy(to, from, bytes); }
Status cuMemcpyHtoDAsync_v2(void* to, void* from, size_t bytes) { return copy(to, from, bytes); }

Status cuMemcpyDtoHAsync_v2(void* to, void* from, size_t bytes) {
  return capture ? WHILE_CAPTURING : copy(to, from, bytes);
}

Status cuModuleLoadData(std::string** module, const char* image) {
  if (strncmp(image, ELFMAG, SELFMAG) != 0) {
    return is_future_gpu() ? (*module = new std::string(image), OK) : UNSUPPORTED_PTX_VERSION;
  }
  if (is_future_gpu()) return NO_BINARY_FOR_GPU;
  // The names of the sections come before their headers.
  Elf64_Ehdr header;
  memcpy(&header, image, sizeof header);
  return *module = new std::string(image, header.e_shoff), OK;
}

// The kernel must be in what NVRTC made as well as in this library.
Status cuModuleGetFunction(Kernel** kernel, const std::string* module, const char* name) {
  if (capture) return WHILE_CAPTURING;
  void* entry = dlsym(RTLD_DEFAULT, name);
  const std::string declared = is_future_gpu() ? std::string(".entry ") + name + "("
                                               : std::string(".text.") + name + '\0';
  if (!entry || module->find(declared) == std::string::npos) return NOT_FOUND;
  return *kernel = new Kernel{entry, name}, OK;
}

Status cuLaunchKernel(const Kernel* kernel, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                      unsigned x, unsigned y, unsigned z, unsigned, void* stream,
                      void** arguments) {
  const auto within = [](u64 count, u64 most) { return 1 <= count && count <= most; };
  if (!within(blocks_x, 0x7fffffff) || !within(blocks_y, 65535) || !within(blocks_z, 65535) ||
      !within(u64(x) * y * z, 1024) || !within(z, 64)) {
    return INVALID_VALUE;
  }
  check_order(*kernel, stream, arguments[1]);
  return enqueue([=, thread_body = bind(*kernel, arguments)] {
    Grid({blocks_x, blocks_y, blocks_z}, {x, y, z}).run(thread_body);
  });
}

Status cuStreamBeginCapture_v2() {
  ++captures_in_any_thread;
  return capture = new Graph, OK;
}

Status cuStreamEndCapture(void*, Graph** graph) {
  --captures_in_any_thread;
  return *graph = capture, capture = nullptr, OK;
}

Status cuStreamIsCapturing(void*, int* active) { return *active = capture != nullptr, OK; }
Status cuGraphInstantiateWithFlags(Graph** runnable, Graph* graph) { return *runnable = graph, OK; }
Status cuGraphGetNodes(Graph* graph, void*, size_t* count) { return *count = graph->size(), OK; }

Status cuGraphLaunch(Graph* graph) {
  for (const auto& work : *graph) work();
  return OK;
}

}  // extern "C"
