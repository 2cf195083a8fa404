// Passes calls on to a real NVRTC: the toolkit's, or the library that MOCK_NVRTC names. The text
// of MOCK_PLANTED_SOURCE is put at the end of the source.
#pragma once

#include <dlfcn.h>

#include <string>

#include "grid.h"

// No function of NVRTC takes more than these six, and x86-64 lets it ignore those it lacks.
inline int call_nvrtc(const char* name, void* a, const void* b, void* c, void* d, void* e, void* f) {
  static void* const library = [] {
    const char* path = getenv("MOCK_NVRTC");
    return dlopen(path ? path : "libnvrtc.so", RTLD_NOW);
  }();
  require(library, "NVRTC cannot be loaded");
  return reinterpret_cast<int (*)(...)>(dlsym(library, name))(a, b, c, d, e, f);
}

#define PASSES_ON(name) \
  int name(void* a, void* b, void* c) { return call_nvrtc(#name, a, b, c, 0, 0, 0); }

extern "C" {

PASSES_ON(nvrtcGetNumSupportedArchs)
PASSES_ON(nvrtcGetSupportedArchs)
PASSES_ON(nvrtcCompileProgram)
PASSES_ON(nvrtcGetProgramLogSize)
PASSES_ON(nvrtcGetProgramLog)
PASSES_ON(nvrtcGetPTXSize)
PASSES_ON(nvrtcGetPTX)
PASSES_ON(nvrtcGetCUBINSize)
PASSES_ON(nvrtcGetCUBIN)
PASSES_ON(nvrtcDestroyProgram)

int nvrtcCreateProgram(void* program, const char* source, void* name, void* count, void* headers,
                       void* names) {
  const char* planted = getenv("MOCK_PLANTED_SOURCE");
  const std::string whole = std::string(source) + (planted ? planted : "");
  return call_nvrtc(__func__, program, whole.c_str(), name, count, headers, names);
}

}  // extern "C"
