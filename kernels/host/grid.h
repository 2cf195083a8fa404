// Runs a grid of GPU threads on the calling thread, one subgroup after another.
//
// A thread runs to its end, unless it exchanges a value with another lane. Then it is parked, on a
// stack of its own, until the subgroup's other threads have ended or are parked too. So the
// kernels' own reduction runs here, and one that waits for a lane that never comes is reported.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>
#include <utility>

#include "uint3.h"

// Ends the process, for a fault that a real device would not report but would get wrong.
inline void require(bool condition, const char* fault) {
  if (condition) return;
  fprintf(stderr, "mock: %s\n", fault);
  abort();
}

class Grid {
 public:
  static constexpr unsigned SUBGROUP = 32;
  // The grid that this thread of the host is running.
  static inline thread_local Grid* running;

  const uint3 blocks, members;
  uint3 block = {};

  Grid(uint3 blocks, uint3 members) : blocks(blocks), members(members) {}

  void run(std::function<void()> thread_body) {
    running = this;
    body = thread_body;
    const unsigned threads = members.x * members.y * members.z;
    for (block.z = 0; block.z < blocks.z; ++block.z) {
      for (block.y = 0; block.y < blocks.y; ++block.y) {
        for (block.x = 0; block.x < blocks.x; ++block.x) {
          for (first = 0; first < threads; first += SUBGROUP) {
            run_subgroup(std::min(SUBGROUP, threads - first));
          }
        }
      }
    }
  }

  // The running thread's position in its block. As on a GPU, x varies fastest within a subgroup.
  uint3 member() const {
    const unsigned index = first + lane;
    return {index % members.x, index / members.x % members.y, index / members.x / members.y};
  }

  // The two would be through pointers that alias, which Metal's compiler may assume they do not.
  void note_store(const void* address) {
    const void* last = std::exchange(lanes[lane].last_store, address);
    require(last != address, "a thread stores to one place twice");
  }

  // Returns the value of lane `lane ^ distance`. `mask` is CUDA's list of the lanes that take part,
  // and 0 on Metal, which has none.
  double exchange(double value, unsigned distance, unsigned mask) {
    const unsigned self = lane;
    lanes[self].request = {value, distance, mask};
    parked |= 1u << self;
    swapcontext(&lanes[self].context, &scheduler);
    return lanes[self].received;
  }

 private:
  static constexpr size_t STACK_BYTES = 64 << 10;

  struct Request {
    double value;
    unsigned distance, mask;
  };

  struct Lane {
    ucontext_t context;
    Request request;
    double received;
    const void* last_store;
  };

  std::function<void()> body;
  // The subgroup's first thread, its size, how many have begun, and the one that is running.
  unsigned first = 0, count = 0, begun = 0, lane = 0;
  unsigned parked = 0;
  ucontext_t scheduler;
  Lane lanes[SUBGROUP];

  // Threads that never park follow each other on one stack, which saves most of the switches.
  static void begin_threads() {
    while (running->begun < running->count) {
      running->lane = running->begun++;
      running->lanes[running->lane].last_store = nullptr;
      running->body();
    }
  }

  void run_subgroup(unsigned threads) {
    static thread_local const auto stacks = std::make_unique<char[]>(SUBGROUP * STACK_BYTES);
    count = threads;
    begun = 0;
    for (unsigned stack = 0; begun < count; ++stack) {
      ucontext_t fiber;
      getcontext(&fiber);
      fiber.uc_stack = {&stacks[stack * STACK_BYTES], 0, STACK_BYTES};
      fiber.uc_link = &scheduler;
      makecontext(&fiber, begin_threads, 0);
      swapcontext(&scheduler, &fiber);
    }
    while (parked) {
      const unsigned waiting = parked;
      for (unsigned i = 0; i < count; ++i) {
        if (waiting >> i & 1) lanes[i].received = answer(i);
      }
      parked = 0;
      for (unsigned i = 0; i < count; ++i) {
        if (waiting >> i & 1) lane = i, swapcontext(&scheduler, &lanes[i].context);
      }
    }
  }

  double answer(unsigned self) const {
    const Request& asked = lanes[self].request;
    const unsigned other = self ^ asked.distance;
    require(other < count && parked >> other & 1, "a lane reads one that takes no part");
    const Request& given = lanes[other].request;
    require(given.distance == asked.distance && given.mask == asked.mask, "lanes are out of step");
    if (asked.mask) {
      require(asked.mask >> self & 1, "a lane is not in its own mask");
      require((asked.mask & ~parked) == 0, "a mask names a lane that takes no part");
    }
    return given.value;
  }
};
