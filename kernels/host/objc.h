// A mock of the Objective-C runtime: as much of it as the objc2 crates call.
//
// There are no classes. A selector is its own name, and leads to one function for every receiver.
#pragma once

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "grid.h"

// Objects point at each other freely, so none is deleted. A buffer frees its bytes.
struct Object {
  std::atomic<long> references = 1;
  // Foundation makes strings and arrays from a bare `alloc`, so every object can be either.
  std::string text;
  std::vector<Object*> items;

  virtual void last_release() {}
  virtual void commit() {}
};

// A closure, as the blocks ABI lays it out. What it captured follows these fields.
struct Block {
  void* isa;
  int flags, reserved;
  void (*invoke)(Block*, Object*);
  struct {
    size_t reserved, size;
    void (*copy)(Block*, Block*);
  }* descriptor;
};

using Selector = const char*;
using Methods = std::map<std::string_view, void*>;

// A row of `Methods`, from a function whose first arguments are the receiver and the selector.
template <class Function>
Methods::value_type method(Selector name, Function function) {
  return {name, reinterpret_cast<void*>(+function)};
}

extern const Methods metal_methods;

inline const Methods foundation_methods = {
    method("alloc", [] { return new Object; }),
    method("new", [] { return new Object; }),
    method("init", [](Object* self) { return self; }),
    method("initWithBytes:length:encoding:",
           [](Object* self, Selector, const char* bytes, size_t length) {
             self->text.assign(bytes, length);
             return self;
           }),
    method("initWithObjects:count:",
           [](Object* self, Selector, Object** items, size_t count) {
             self->items.assign(items, items + count);
             return self;
           }),
    // An error is its own description.
    method("localizedDescription", [](Object* self) { return self; }),
    method("lengthOfBytesUsingEncoding:", [](Object* self) { return self->text.size(); }),
    method("UTF8String", [](Object* self) { return self->text.c_str(); }),
    method("count", [](Object* self) { return self->items.size(); }),
    method("getObjects:", [](Object* self, Selector, Object** to) {
      std::copy(self->items.begin(), self->items.end(), to);
    }),
};

extern "C" {

void* objc_msg_lookup(Object*, Selector selector) {
  for (const Methods* methods : {&metal_methods, &foundation_methods}) {
    if (auto found = methods->find(selector); found != methods->end()) return found->second;
  }
  require(false, (std::string("no method ") + selector).c_str());
  return nullptr;
}

Selector sel_registerName(const char* name) { return strdup(name); }
const char* sel_getName(Selector selector) { return selector; }
bool sel_isEqual(Selector a, Selector b) { return strcmp(a, b) == 0; }

Object* objc_retain(Object* object) {
  if (object) ++object->references;
  return object;
}

void objc_release(Object* object) {
  if (object && --object->references == 0) object->last_release();
}

Object* objc_retainAutoreleasedReturnValue(Object* object) { return objc_retain(object); }
void* objc_autoreleasePoolPush() { return nullptr; }
void objc_autoreleasePoolPop(void*) {}

// Any address will do for a class.
void *_OBJC_CLASS_NSString[8], *_OBJC_CLASS_NSArray[8], *_OBJC_CLASS_MTLCompileOptions[8],
    *_OBJC_CLASS_MTLFunctionConstantValues[8], *_OBJC_CLASS_MTLResidencySetDescriptor[8],
    *_NSConcreteStackBlock[32];
void* objc_getClass(const char*) { return _OBJC_CLASS_NSString; }
void* object_getClass(void* object) { return object; }
const char* class_getName(void*) { return "mock"; }
bool class_isMetaClass(void*) { return false; }

Block* _Block_copy(Block* block) {
  constexpr int HAS_COPY_HELPER = 1 << 25;
  const size_t size = block->descriptor->size;
  auto copy = static_cast<Block*>(memcpy(malloc(size), block, size));
  if (block->flags & HAS_COPY_HELPER) block->descriptor->copy(copy, block);
  return copy;
}

void _Block_release(Block*) {}

}  // extern "C"
