// A mock of Metal, so that the real Candle and the real Rust glue drive the real rope.metal
// without a Mac. Candle's own kernels are not here, so tests upload their inputs.
//
// Work runs as soon as it is encoded, which would hide a race. So every access is checked against
// the order that Metal promises for untracked buffers: a barrier within an encoder, and a fence
// from one encoder to the next. Work counts as unfinished until someone waits for it.
//
// With MOCK_APPLE5 set, it is a GPU whose threads cannot shuffle, like a virtual machine's. The
// text of MOCK_PLANTED_SOURCE is put at the end of the source, which a compiler then checks.
#include <dlfcn.h>
#include <unistd.h>

#include <deque>
#include <fstream>
#include <mutex>
#include <set>
#include <utility>

#include "objc.h"

#define __METAL_VERSION__
#include "headers.h"
// The entry points.
#include "../rope.metal"
#undef kernel

static bool is_apple5() { return getenv("MOCK_APPLE5"); }

float metal::simd_shuffle_xor(float value, u16 distance) {
  require(!is_apple5(), "an Apple5 GPU cannot shuffle");
  return float(Grid::running->exchange(value, distance, 0));
}

namespace {

struct Size {
  size_t width, height, depth;
};

struct Range {
  size_t start, length;
};

// Guards the queue, and all that tracks the order of work.
std::mutex mutex;

struct CommandBuffer;
std::deque<CommandBuffer*> queue;

struct CommandBuffer : Object {
  enum Status : size_t { NOT_ENQUEUED = 0, COMMITTED = 2, COMPLETED = 4 };
  std::atomic<Status> status = NOT_ENQUEUED;
  std::vector<Block*> handlers;

  void commit() override {
    std::lock_guard lock(mutex);
    require(status == NOT_ENQUEUED, "a command buffer is committed twice");
    status = COMMITTED;
    queue.push_back(this);
  }

  void wait() {
    usleep(200);  // As on a GPU, other threads get to encode meanwhile.
    std::vector<CommandBuffer*> finished;
    for (std::lock_guard lock(mutex); status != COMPLETED; queue.pop_front()) {
      finished.push_back(queue.front());
      queue.front()->status = COMPLETED;
    }
    for (CommandBuffer* commands : finished) {
      for (Block* handler : commands->handlers) handler->invoke(handler, commands);
    }
  }
};

struct Encoder;

struct Buffer : Object {
  char* bytes = nullptr;
  size_t length = 0;
  bool is_private = false;
  Encoder* last_writer = nullptr;

  // Exactly the bytes asked for, so that the sanitizer sees an overrun, and full of NaN.
  static Buffer* make(size_t length, size_t options) {
    constexpr size_t STORAGE_MODE = 0xf0, PRIVATE = 0x20;
    void* bytes;
    if (length == 0 || posix_memalign(&bytes, 256, length)) return nullptr;
    auto buffer = new Buffer;
    buffer->bytes = static_cast<char*>(memset(bytes, 0xff, length));
    buffer->length = length;
    buffer->is_private = (options & STORAGE_MODE) == PRIVATE;
    return buffer;
  }

  void last_release() override { free(bytes); }
};

struct Fence : Object {
  // The encoders that are done when it is passed.
  std::set<Encoder*> follows;
};

// The numbers of the buffers that a dispatch touches. They come from the kernel's own arguments,
// and not from how the glue bound them.
struct Accesses {
  size_t bound;
  std::vector<size_t> reads, writes;
};

template <class Arguments>
const Arguments& as(const std::vector<char>& bytes) {
  require(bytes.size() == sizeof(Arguments), "a kernel's arguments have the wrong size");
  return *reinterpret_cast<const Arguments*>(bytes.data());
}

template <class Index>
Accesses rotation_accesses(const Launch<Index>& launch, size_t bound) {
  enum { COSINES = 1, SINES = 2, SRC = 3, DST = 6, WEIGHTS = 9, SLOTS = 12 };
  Accesses accesses = {bound, {COSINES, SINES}, {}};
  for (size_t i = 0; i < 3; ++i) {
    const OperandArgs<Index>& operand = launch.operands[i];
    if (operand.head_step == 0) continue;
    accesses.reads.push_back(SRC + i);
    accesses.writes.push_back(DST + i);
    if (operand.norm.kind != WEIGHT_ABSENT) accesses.reads.push_back(WEIGHTS + i);
    if (operand.pages.kind != ID_ABSENT) accesses.reads.push_back(SLOTS + i);
  }
  return accesses;
}

Accesses find_accesses(const std::string& kernel, const std::vector<char>& arguments) {
  if (kernel.starts_with("rope_table")) {
    if (as<TableLaunch>(arguments).id_kind == ID_ABSENT) return {2, {}, {1}};
    return {2, {2}, {1}};
  }
  if (kernel.starts_with("rope_wide")) return rotation_accesses(as<Launch<u64>>(arguments), 14);
  return rotation_accesses(as<Launch<u32>>(arguments), kernel.starts_with("rope_packed") ? 8 : 14);
}

uint3 to_uint3(Size size) {
  require(size.width && size.height && size.depth, "a dispatch is empty");
  require((size.width | size.height | size.depth) >> 32 == 0, "a dispatch is too large");
  return {u32(size.width), u32(size.height), u32(size.depth)};
}

// Below the usual 1024, as for a kernel that needs many registers.
constexpr size_t MAX_THREADS = 192;

struct Encoder : Object {
  CommandBuffer* commands;
  std::set<Encoder*> follows;
  // Since the last barrier.
  std::set<Buffer*> read, written;
  Object* pipeline = nullptr;
  std::vector<char> arguments;
  Buffer* buffers[15] = {};

  explicit Encoder(CommandBuffer* commands) : commands(commands) {}

  bool is_done() const { return commands->status == CommandBuffer::COMPLETED; }

  void check_fence(Buffer* buffer, bool writes) {
    std::lock_guard lock(mutex);
    Encoder* writer = buffer->last_writer;
    require(!writer || writer == this || writer->is_done() || follows.contains(writer),
            "a race: no fence follows the write of a buffer");
    if (writes) buffer->last_writer = this;
  }

  void check_order(const Accesses& accesses) {
    for (size_t i : accesses.reads) {
      require(!written.contains(buffers[i]), "a race: no barrier before a read");
      check_fence(buffers[i], false);
    }
    for (size_t i : accesses.writes) {
      require(!written.contains(buffers[i]) && !read.contains(buffers[i]),
              "a race: no barrier before a write");
      check_fence(buffers[i], true);
    }
    for (size_t i : accesses.reads) read.insert(buffers[i]);
    for (size_t i : accesses.writes) written.insert(buffers[i]);
  }

  void dispatch(Size blocks, Size members) {
    require(members.width * members.height * members.depth <= MAX_THREADS,
            "a threadgroup is larger than its pipeline allows");
    const Accesses accesses = find_accesses(pipeline->text, arguments);
    char* at[15] = {arguments.data()};
    for (size_t i = 1; i <= accesses.bound; ++i) {
      require(buffers[i], "a kernel's buffer is not bound");
      at[i] = buffers[i]->bytes;
    }
    check_order(accesses);

    // The x86-64 calling convention lets a kernel ignore the arguments that it does not declare.
    using Entry = void (*)(uint3, uint3, uint3, uint3, ...);
    const auto entry = reinterpret_cast<Entry>(dlsym(RTLD_DEFAULT, pipeline->text.c_str()));
    Grid grid(to_uint3(blocks), to_uint3(members));
    grid.run([&] {
      entry(grid.block, grid.blocks, grid.member(), grid.members, at[0], at[1], at[2], at[3], at[4],
            at[5], at[6], at[7], at[8], at[9], at[10], at[11], at[12], at[13], at[14]);
    });
    // Metal would keep these, but they may then be another op's.
    std::fill(std::begin(buffers), std::end(buffers), nullptr);
    arguments.clear();
  }

  char* blit_range(Buffer* buffer, Range range, bool writes) {
    require(range.start + range.length <= buffer->length, "a blit runs past its buffer");
    check_fence(buffer, writes);
    return buffer->bytes + range.start;
  }
};

Object* const gpu = new Object;

Object* with_text(const std::string& text) {
  auto object = new Object;
  object->text = text;
  return object;
}

// What the host's compiler has against the source at `path`.
std::string compiler_errors(const std::string& path) {
  const std::string command =
      "LD_PRELOAD= g++ -fsyntax-only -w -x c++ -D__METAL_VERSION__ -I" MOCK_FOLDER " '" + path +
      "' 2>&1";
  FILE* output = popen(command.c_str(), "r");
  std::string errors;
  for (int c; (c = fgetc(output)) != EOF;) errors += char(c);
  return pclose(output) == 0 ? "" : errors;
}

// The kernels are built in, so the source is only saved, for .ci/metal to check.
Object* new_library(Object*, Selector, Object* source, Object* options, Object** error) {
  require(options && options->text == "precise", "fast math would drop NaN");
  const char *path = getenv("ROPE_METAL_SOURCE"), *planted = getenv("MOCK_PLANTED_SOURCE");
  const bool is_ours = source->text.find("ROPE_PRELUDE") != std::string::npos;
  if (!path || !is_ours) return new Object;
  std::ofstream(path) << source->text << (planted ? planted : "");
  const std::string errors = planted ? compiler_errors(path) : "";
  return errors.empty() ? new Object : (*error = with_text(errors), nullptr);
}

}  // namespace

extern "C" Object* MTLCreateSystemDefaultDevice() { return objc_retain(gpu); }

const Methods metal_methods = {
    // The device.
    method("device", [] { return gpu; }),
    method("registryID", [] { return u64(1); }),
    method("supportsFamily:",
           [](Object*, Selector, long family) {
             constexpr long APPLE5 = 1005;
             return !is_apple5() || family <= APPLE5;
           }),
    method("newCommandQueue", [] { return new Object; }),
    method("newResidencySetWithDescriptor:error:", [] { return new Object; }),
    method("requestResidency", [] {}),
    method("addResidencySet:", [] {}),
    method("addAllocation:", [] {}),
    method("removeAllocation:", [] {}),
    method("setLabel:", [] {}),

    // Buffers.
    method("newBufferWithLength:options:",
           [](Object*, Selector, size_t length, size_t options) {
             return Buffer::make(length, options);
           }),
    method("newBufferWithBytes:length:options:",
           [](Object*, Selector, const void* bytes, size_t length, size_t options) {
             Buffer* buffer = Buffer::make(length, options);
             if (buffer) memcpy(buffer->bytes, bytes, length);
             return buffer;
           }),
    method("length", [](Buffer* self) { return self->length; }),
    method("contents",
           [](Buffer* self) {
             require(!self->is_private, "the host reads a private buffer");
             return self->bytes;
           }),

    // Kernels. A function or a pipeline is its name.
    method("setFastMathEnabled:",
           [](Object* self, Selector, bool fast) { self->text = fast ? "" : "precise"; }),
    {"newLibraryWithSource:options:error:", reinterpret_cast<void*>(new_library)},
    method("newFunctionWithName:",
           [](Object*, Selector, Object* name) {
             return dlsym(RTLD_DEFAULT, name->text.c_str()) ? with_text(name->text) : nullptr;
           }),
    method("newComputePipelineStateWithFunction:error:",
           [](Object*, Selector, Object* function) { return with_text(function->text); }),
    method("maxTotalThreadsPerThreadgroup", [] { return MAX_THREADS; }),
    method("threadExecutionWidth", [] { return size_t(Grid::SUBGROUP); }),

    // Command buffers.
    method("commandBuffer", [] { return new CommandBuffer; }),
    method("status", [](CommandBuffer* self) { return self->status.load(); }),
    method("commit", [](Object* self) { self->commit(); }),
    method("waitUntilCompleted", [](CommandBuffer* self) { self->wait(); }),
    method("addCompletedHandler:",
           [](CommandBuffer* self, Selector, Block* handler) {
             self->handlers.push_back(handler);
           }),
    method("computeCommandEncoderWithDispatchType:",
           [](CommandBuffer* self) { return new Encoder(self); }),
    method("blitCommandEncoder", [](CommandBuffer* self) { return new Encoder(self); }),
    method("endEncoding", [] {}),

    // Order.
    method("newFence", [] { return new Fence; }),
    method("updateFence:",
           [](Encoder* self, Selector, Fence* fence) {
             std::lock_guard lock(mutex);
             fence->follows = std::exchange(self->follows, {});
             fence->follows.insert(self);
           }),
    method("waitForFence:",
           [](Encoder* self, Selector, Fence* fence) {
             std::lock_guard lock(mutex);
             for (Encoder* earlier : fence->follows) {
               if (!earlier->is_done()) self->follows.insert(earlier);
             }
           }),
    method("memoryBarrierWithScope:", [](Encoder* self) { self->read = self->written = {}; }),

    // Work.
    method("setComputePipelineState:",
           [](Encoder* self, Selector, Object* pipeline) { self->pipeline = pipeline; }),
    method("setBuffer:offset:atIndex:",
           [](Encoder* self, Selector, Buffer* buffer, size_t offset, size_t index) {
             require(offset == 0, "a buffer is not bound from its start");
             self->buffers[index] = buffer;
           }),
    method("setBytes:length:atIndex:",
           [](Encoder* self, Selector, const char* bytes, size_t length, size_t index) {
             require(index == 0 && length <= 4096, "arguments are misplaced or too long");
             self->arguments.assign(bytes, bytes + length);
           }),
    method("dispatchThreadgroups:threadsPerThreadgroup:",
           [](Encoder* self, Selector, Size blocks, Size members) {
             self->dispatch(blocks, members);
           }),
    method("copyFromBuffer:sourceOffset:toBuffer:destinationOffset:size:",
           [](Encoder* self, Selector, Buffer* from, size_t start, Buffer* to, size_t offset,
              size_t length) {
             const char* source = self->blit_range(from, {start, length}, false);
             memmove(self->blit_range(to, {offset, length}, true), source, length);
           }),
    method("fillBuffer:range:value:",
           [](Encoder* self, Selector, Buffer* buffer, Range range, unsigned char value) {
             memset(self->blit_range(buffer, range, true), value, range.length);
           }),
};
