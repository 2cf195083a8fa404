// Built into both CUDA and Metal.
#pragma once

struct uint3 {
  unsigned x, y, z;
};
