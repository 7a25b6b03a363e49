// The part of `gpu.core` that lua/gpu/distributed stands on.
#include <string.h>

#include "module/fusion/fusion.h"
#include "runtime/environment.h"
#include "runtime/work.h"

// The ranks of a machine take its GPUs in turn, unless a device has been chosen or used.
static void choose_gpu(lua_State *L, Module *module, const Team *team) {
  if (module->current || environment("GPUTILE_DEVICE")) return;
  const Backend *backend = current_device(L)->backend;
  Device *gpus[MAX_DEVICES];
  int count = 0;
  for (int i = 0; i < module->runtime.device_count; i++)
    if (module->runtime.devices[i]->backend == backend) gpus[count++] = module->runtime.devices[i];
  if (count) module->current = gpus[team->local_rank % count];
}

// core.join(): the rank, the count of ranks, and the rank on this machine.
static int core_join(lua_State *L) {
  Module *module = module_of(L);
  Error error;
  if (!module->runtime.team && !team_join(&module->runtime.team, &error)) fail_with(L, &error);
  const Team *team = module->runtime.team;
  if (team) choose_gpu(L, module, team);
  lua_pushinteger(L, team ? team->rank + 1 : 1);
  lua_pushinteger(L, team ? team->size : 1);
  lua_pushinteger(L, team ? team->local_rank + 1 : 1);
  return 3;
}

static void describe_payload(Payload *payload, const Strided *view) {
  payload->dtype = view->dtype, payload->rank = view->rank;
  memcpy(payload->shape, view->shape, (size_t)view->rank * sizeof *view->shape);
}

// core.collective(target, turn, source, kind, reduction, to, from): `target` and `turn`. The arrays are row-major and
// of one device, and `source` is false in place. The last two are ranks, or 0.
//
// All ranks must run the same collectives in the same order, whatever each does with the results. So every call is
// said to write the one array `turn`, and gpu.fuse will neither drop it nor move it past another.
static int core_collective(lua_State *L) {
  enum { TARGET = 1, TURN, SOURCE, KIND, REDUCTION, TO, FROM };
  Module *module = module_of(L);
  Runtime *runtime = &module->runtime;
  const Array *target = check_live_array(L, TARGET);
  const Array *source = lua_toboolean(L, SOURCE) ? check_live_array(L, SOURCE) : target;
  check_writable(L, target);
  if (is_dry_run(module)) return lua_settop(L, TURN), 2;
  if (!runtime->team) fail(L, "this process is in no group");
  if (runtime->journal || runtime->rehearsals)
    fail(L, "a function that gpu.autotune tunes cannot hold a collective, since each rank makes its own trials");
  if (module->record)
    await_arrays(L, module, 3, (const Array *[]){check_live_array(L, TURN), target, source},
                 (bool[]){true, true, false});

  Collective collective;
  memset(&collective, 0, sizeof collective); // its padding is sent too
  collective.kind = (CollectiveKind)luaL_checkoption(L, KIND, NULL, collective_names);
  collective.reduction = (Reduction)luaL_checkoption(L, REDUCTION, NULL, reduction_names);
  collective.on_host = array_device(target)->is_host;
  collective.to = (int)lua_tointeger(L, TO) - 1, collective.from = (int)lua_tointeger(L, FROM) - 1;
  describe_payload(&collective.sent, &source->view);
  describe_payload(&collective.received, &target->view);
  Error error;
  if (!work_collective(&collective, array_use(target, true), array_use(source, false), &error)) fail_with(L, &error);
  return lua_settop(L, TURN), 2;
}

void distributed_open(lua_State *L) {
  static const Operation collective = {"collective", OPERATION_FUNCTION, .is_recorded = true};
  lua_pushcfunction(L, core_join);
  lua_setfield(L, -2, "join");
  lua_pushcfunction(L, core_collective);
  make_recordable(L, &collective);
  lua_setfield(L, -2, collective.name);
}
