// The kernels' headers, with every store shown to the grid first.
#pragma once

#include "../prelude.h"
#include "grid.h"

template <class T, int N, class Index>
void watched_store(char* buffer, Index pack, Pack<T, N> values) {
  Grid::running->note_store(buffer + pack * sizeof values);
  store(buffer, pack, values);
}

#define store watched_store
#include "../formats.h"
#include "../arguments.h"
#include "../store.h"
#include "../rope.h"
#include "../table.h"
#undef store
