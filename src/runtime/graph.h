// Work that is recorded once and queued many times.
#pragma once

#include "runtime/temporaries.h"
#include "runtime/work.h"

// Zeroed, it is empty. It holds the buffers that its work uses; the programs must outlive its last launch.
typedef struct Graph {
  Arena arena;
  VECTOR(Work) recorded;
  VECTOR(Work) merged; // the same, with each run of work for one device as one graph of that device's
  Temporaries temporaries;
  bool puts_off_compiling; // until graph_compile
} Graph;

// Copies the work, and compiles what it needs.
bool graph_record(Graph *graph, const Work *work, Error *error);
// Compiles together what the work from `first` on needs. If a launch does not compile, it and the work after it are
// dropped.
bool graph_compile(Graph *graph, Runtime *runtime, int first, Error *error);
// After the last graph_record.
bool graph_finish(Graph *graph, Error *error);
// An unfinished graph may be launched too.
bool graph_launch(const Graph *graph, Runtime *runtime, Error *error);
// Launches may still be queued.
void graph_free(Graph *graph);
