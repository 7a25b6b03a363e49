// A driver's own capture forbids much that a script does without asking: allocating, freeing in a finalizer, loading
// a module. So work is recorded here, with no driver involved, and the device makes its graphs at the end.
#include "runtime/graph.h"

#include <stdlib.h>

#include "runtime/program.h"

typedef struct Recording {
  Graph *graph;
  const Work *work;
} Recording;

static void copy_work(void *context) {
  Graph *graph = ((Recording *)context)->graph;
  Arena *arena = &graph->arena;
  Work work = *((Recording *)context)->work;
  Use *uses = arena_copy(arena, work.uses, (size_t)work.use_count * sizeof(Use));
  Strided *views = NULL; // a launch has one for each use
  work.uses = uses;
  if (work.kind == WORK_LAUNCH) {
    Arguments *arguments = arena_copy(arena, work.launch.arguments, sizeof *arguments);
    views = NEW(arena, Strided, arguments->array_count);
    for (int i = 0; i < arguments->array_count; i++) views[i] = *arguments->arrays[i], arguments->arrays[i] = &views[i];
    work.launch.arguments = arguments;
    work.launch.grid = arena_copy(arena, work.launch.grid, sizeof(Grid));
  }
  if (work.kind == WORK_COLLECTIVE) work.collective = arena_copy(arena, work.collective, sizeof *work.collective);
  for (int i = 0; i < work.use_count; i++) {
    if (views && work.launch.program->source) buffer_stays_put(uses[i].buffer); // it may store the address
    temporaries_note_use(&graph->temporaries, arena, graph->recorded.count, &uses[i], views ? &views[i] : NULL);
  }
  PUSH(arena, graph->recorded, work);
  for (int i = 0; i < work.use_count; i++) buffer_hold(uses[i].buffer);
}

static bool prepare(const Work *work, Error *error) {
  return work->kind != WORK_LAUNCH || work->device->ops->prepare(work->device, &work->launch, error);
}

bool graph_record(Graph *graph, const Work *work, Error *error) {
  if (!graph->puts_off_compiling && !prepare(work, error)) return false;
  if (arena_run(&graph->arena, copy_work, &(Recording){graph, work}, error)) return true;
  graph->temporaries = (Temporaries){0}; // it may have noted uses that the graph lacks
  return false;
}

static void drop_work_from(Graph *graph, int first) {
  graph->temporaries = (Temporaries){0};
  for (int i = first; i < graph->recorded.count; i++) {
    const Work *work = &graph->recorded.items[i];
    for (int j = 0; j < work->use_count; j++) buffer_drop(work->uses[j].buffer);
  }
  graph->recorded.count = first;
}

bool graph_compile(Graph *graph, Runtime *runtime, int first, Error *error) {
  int count = graph->recorded.count;
  for (int i = 0; i < runtime->device_count && first < count; i++)
    if (runtime->devices[i]->ops->load)
      compile_together(runtime->devices[i], graph->recorded.items + first, count - first);
  for (int i = first; i < count; i++)
    if (!prepare(&graph->recorded.items[i], error)) return drop_work_from(graph, i), false;
  return true;
}

static int by_buffer(const void *a, const void *b) {
  uint64_t x = ((const Use *)a)->buffer->serial, y = ((const Use *)b)->buffer->serial;
  return (x > y) - (x < y);
}

// One use of each buffer, which covers all that the run makes of it.
static void gather_uses(Arena *arena, const Work *run, int count, Work *replay) {
  VECTOR(Use) uses = {0};
  for (const Work *work = run; work < run + count; work++)
    for (int i = 0; i < work->use_count; i++)
      if (work->uses[i].bytes) PUSH(arena, uses, work->uses[i]);
  if (!uses.count) return;
  qsort(uses.items, (size_t)uses.count, sizeof(Use), by_buffer);
  Use *hull = uses.items;
  for (const Use *use = hull + 1; use < uses.items + uses.count; use++) {
    if (use->buffer != hull->buffer) *++hull = *use;
    use_widen(hull, use);
  }
  replay->uses = uses.items;
  replay->use_count = (int)(hull - uses.items) + 1;
}

static void merge(void *context) {
  Graph *graph = context;
  Arena *arena = &graph->arena;
  for (const Work *run = graph->recorded.items, *end = run + graph->recorded.count; run < end;) {
    Device *device = run->device;
    int count = 0;
    while (device->ops->create_graph && run + count < end && run[count].device == device &&
           work_is_self_contained(&run[count]))
      count++;
    if (count < 2) {
      PUSH(arena, graph->merged, *run++);
      continue;
    }
    Work replay = {.kind = WORK_REPLAY, .device = device};
    gather_uses(arena, run, count, &replay);
    PUSH(arena, graph->merged, replay);
    void *made = device->ops->create_graph(device, run, count, arena->error);
    if (!made) arena_escape(arena);
    graph->merged.items[graph->merged.count - 1].replay = made;
    run += count;
  }
}

bool graph_finish(Graph *graph, Error *error) { return arena_run(&graph->arena, merge, graph, error); }

static bool uses_recalled(const Graph *graph) {
  for (int i = 0; i < graph->recorded.count; i++)
    for (int j = 0; j < graph->recorded.items[i].use_count; j++)
      if (graph->recorded.items[i].uses[j].buffer->recalled) return true;
  return false;
}

bool graph_launch(const Graph *graph, Runtime *runtime, Error *error) {
  if (runtime->recalled && uses_recalled(graph))
    return error_set(error, "this graph uses an array that the host lent for one call, which has ended: "
                            "capture work on an array of the script's own, and copy to or from that");
  bool piecemeal =
      !graph->merged.count || runtime->capture || runtime->trace || runtime->profile.users || runtime->check;
  const Work *works = piecemeal ? graph->recorded.items : graph->merged.items;
  for (int i = 0; i < (piecemeal ? graph->recorded.count : graph->merged.count); i++)
    if (!work_queue(&works[i], error)) return false;
  return true;
}

void graph_free(Graph *graph) {
  for (int i = 0; i < graph->merged.count; i++) {
    const Work *work = &graph->merged.items[i];
    if (work->kind == WORK_REPLAY && work->replay) work->device->ops->destroy_graph(work->replay);
  }
  drop_work_from(graph, 0);
  arena_free(&graph->arena);
  *graph = (Graph){0};
}
