// gpu.capture, and the graph userdata.
//
// A graph's user value is its table of notes. The keys keep alive the kernels that it launches, and `before_launch` is
// a function that the library may put there, which is how random numbers advance. `runs_once` is true in the notes
// of work that is only held back to be compiled.
#include "base/fields.h"
#include "module/fusion/fusion.h"
#include "runtime/graph.h"

static const char GRAPH[] = "gpu.graph"; // its address tags the userdata, and keys the metatable in the registry
static const char NOTES_KEY = 0;         // in the registry: the notes of the graph being captured

typedef struct LuaGraph {
  const void *tag;
  Graph graph;
  uint64_t serial;
  bool freed;
} LuaGraph;

void refuse_in_capture(lua_State *L, const Runtime *runtime, const char *what) {
  if (runtime->observer) runtime->observer->note(runtime->observer, NULL);
  if (runtime->capture)
    fail(L, "cannot %s inside gpu.capture, which records work without running it: do that after g:launch()", what);
}

void keep_in_capture(lua_State *L, int index) {
  index = lua_absindex(L, index);
  lua_rawgetp(L, LUA_REGISTRYINDEX, &NOTES_KEY);
  lua_pushvalue(L, index);
  lua_pushboolean(L, true);
  lua_rawset(L, -3);
  lua_pop(L, 1);
}

int core_capturing(lua_State *L) {
  if (!module_of(L)->runtime.capture) return 0;
  lua_rawgetp(L, LUA_REGISTRYINDEX, &NOTES_KEY);
  return 1;
}

int core_uncaptured(lua_State *L) {
  Runtime *runtime = &module_of(L)->runtime;
  Graph *capture = runtime->capture;
  bool dry_run = module_of(L)->dry_run;
  runtime->capture = NULL, module_of(L)->dry_run = false;
  int status = lua_pcall(L, lua_gettop(L) - 1, 1, 0);
  runtime->capture = capture, module_even_closed(L)->dry_run = dry_run;
  return status == LUA_OK ? 1 : lua_error(L);
}

// Outside a capture, the work goes to a graph that is launched once and then freed.
int core_compiled_together(lua_State *L) {
  enum { OUTER_NOTES = 1, NOTES, FUNCTION };
  luaL_checktype(L, 1, LUA_TFUNCTION);
  Module *module = module_of(L);
  Runtime *runtime = &module->runtime;
  Graph own = {0}, *outer = runtime->capture, *graph = outer ? outer : &own;
  lua_rawgetp(L, LUA_REGISTRYINDEX, &NOTES_KEY);
  if (outer) {
    lua_pushvalue(L, -1);
  } else {
    lua_newtable(L);
    set_boolean(L, "runs_once", true);
  }
  lua_pushvalue(L, -1);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &NOTES_KEY);
  lua_rotate(L, 1, 2);

  int first = graph->recorded.count;
  bool nested = graph->puts_off_compiling;
  runtime->capture = graph, graph->puts_off_compiling = true;
  int status = lua_pcall(L, lua_gettop(L) - FUNCTION, LUA_MULTRET, 0);
  runtime->capture = outer, graph->puts_off_compiling = nested;

  // Of several errors, the earliest work's is raised.
  Error error;
  bool done = nested || graph_compile(graph, runtime, first, &error);
  WorkObserver *observer = runtime->observer; // which has been told already
  runtime->observer = NULL;
  watch_for_interrupts(module);
  done &= graph_launch(&own, runtime, &error);
  runtime->observer = observer;
  graph_free(&own);
  luaL_checkstack(L, 1, NULL);
  lua_pushvalue(L, OUTER_NOTES);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &NOTES_KEY);
  if (!done) fail_with(L, &error);
  return status == LUA_OK ? lua_gettop(L) - NOTES : lua_error(L);
}

static int gpu_capture(lua_State *L) {
  enum { FUNCTION = 1, OUTER_NOTES, RESULT };
  if (!lua_isfunction(L, 1)) fail(L, "gpu.capture takes a function that queues the work, not %s", show_value(L, 1));
  if (lua_gettop(L) > 1) fail(L, "gpu.capture takes one function and no arguments for it: write function() f(x) end");
  if (module_of(L)->watched) fail(L, "gpu.capture cannot be called inside gpu.grad: capture the whole step instead");
  Runtime *runtime = &module_of(L)->runtime;
  lua_rawgetp(L, LUA_REGISTRYINDEX, &NOTES_KEY);
  LuaGraph *graph = lua_newuserdatauv(L, sizeof *graph, 1);
  *graph = (LuaGraph){.tag = GRAPH, .serial = ++runtime->last_serial};
  lua_newtable(L);
  lua_pushvalue(L, -1);
  lua_setiuservalue(L, RESULT, 1);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &NOTES_KEY);

  Graph *outer = runtime->capture;
  runtime->capture = &graph->graph;
  lua_pushvalue(L, FUNCTION);
  int status = lua_pcall(L, 0, 0, 0);
  runtime->capture = outer;
  lua_pushvalue(L, OUTER_NOTES);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &NOTES_KEY);

  Error error;
  if (status != LUA_OK || !graph_finish(&graph->graph, &error)) {
    graph_free(&graph->graph);
    if (status != LUA_OK) lua_error(L);
    fail_with(L, &error);
  }
  // Only now, so that it is finalized before any kernel that it launches.
  lua_rawgetp(L, LUA_REGISTRYINDEX, GRAPH);
  lua_setmetatable(L, RESULT);
  return 1;
}

static LuaGraph *check_graph(lua_State *L, const char *method) {
  LuaGraph *graph = to_tagged(L, 1, sizeof *graph, GRAPH);
  if (!graph) fail(L, "'%s' is a method of a graph: write g:%s(), with a colon", method, method);
  return graph;
}

static int lua_graph_launch(lua_State *L) {
  const LuaGraph *graph = check_graph(L, "launch");
  if (lua_gettop(L) > 1) fail(L, "g:launch takes no arguments: keep what changes in an array, and write to that");
  Module *module = module_of(L);
  if (module->watched) fail(L, "gpu.grad cannot see what a graph does: call the function that was captured");
  record_settle(L, module);
  lua_getiuservalue(L, 1, 1);
  if (!graph->freed && lua_getfield(L, 2, "before_launch") != LUA_TNIL) lua_call(L, 0, 0);
  if (graph->freed) fail(L, "this graph has been freed");
  if (module->runtime.capture) keep_in_capture(L, 2);
  watch_for_interrupts(module);
  Error error;
  if (!graph_launch(&graph->graph, &module->runtime, &error)) fail_with(L, &error);
  return 0;
}

static int collect_graph(lua_State *L) {
  LuaGraph *graph = check_graph(L, "free");
  graph->freed = true;
  graph_free(&graph->graph);
  lua_pushnil(L);
  lua_setiuservalue(L, 1, 1);
  return 0;
}

static int lua_graph_free(lua_State *L) {
  return outlives_rehearsal(L, check_graph(L, "free")->serial) ? 0 : collect_graph(L);
}

static int lua_graph_call(lua_State *L) { fail(L, "a graph is launched, not called: write g:launch()"); }

void graph_open(lua_State *L) {
  static const luaL_Reg methods[] = {{"launch", lua_graph_launch}, {"free", lua_graph_free}, {NULL, NULL}};
  static const luaL_Reg events[] = {
      {"__gc", collect_graph}, {"__close", lua_graph_free}, {"__call", lua_graph_call}, {NULL, NULL}};
  define_type(L, GRAPH, methods, events);
  lua_pushcfunction(L, gpu_capture);
  lua_setfield(L, -2, "capture");
}
