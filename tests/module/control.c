// A host that calls, listens to, limits and stops its scripts. Prints "ok", or what went wrong.
//   GPUTILE_DEVICE=ID control PART
//   control file PATH
#include <gputile.h>
#include <lauxlib.h>
#include <lualib.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define COUNT_OF(list) ((int)(sizeof(list) / sizeof *(list)))

static lua_State *L;
static const char *device, *subject = "";

#define CHECK(condition) check(condition, #condition, __LINE__)
static void check(bool holds, const char *condition, int line) {
  if (holds) return;
  printf("line %d: %s\n%s\n%s\n%s\n", line, condition, subject, gputile_error(L), gputile_traceback(L));
  exit(1);
}

static bool runs(const char *source) { return !gputile_run(L, source, NULL); }
static bool says(int status, const char *text) { return status && strstr(gputile_error(L), text); }
static bool fails(const char *source, const char *text) { return says(gputile_run(L, source, NULL), text); }
static int call(const char *name, gputile_value argument, gputile_value *result) {
  return gputile_call(L, name, &argument, 1, result, result != NULL);
}

static void values(void) {
  CHECK(runs("function echo(...) return ... end\n"
             "function kinds(a, b, c, d, e, f)\n"
             "  return a == nil and b == false and math.type(c) == 'integer' and math.type(d) == 'float' and\n"
             "    e == 'a\\0b' and f == 'text'\n"
             "end\n"
             "module = { inner = { double = setmetatable({}, { __call = function(_, x) return 2 * x end }) } }"));
  const gputile_value given[] = {{.type = GPUTILE_NIL},
                                 {GPUTILE_BOOLEAN, .integer = 0},
                                 {GPUTILE_INTEGER, .integer = INT64_MAX},
                                 {GPUTILE_FLOAT, .number = 2},
                                 {GPUTILE_STRING, .string = "a\0b", .length = 3},
                                 {GPUTILE_STRING, .string = "text", .length = GPUTILE_STRLEN}};
  gputile_value got[GPUTILE_MAX_VALUES + 1];
  CHECK(!gputile_call(L, "kinds", given, 6, got, 1) && got[0].type == GPUTILE_BOOLEAN && got[0].integer == 1);
  CHECK(!gputile_call(L, "echo", given, 6, got, GPUTILE_MAX_VALUES) && runs("collectgarbage()"));
  for (int i = 0; i < GPUTILE_MAX_VALUES; i++) CHECK(got[i].type == (i < 6 ? given[i].type : GPUTILE_NIL));
  CHECK(!gputile_call(L, "echo", got, GPUTILE_MAX_VALUES, got, GPUTILE_MAX_VALUES) && runs("collectgarbage()"));
  CHECK(got[2].integer == INT64_MAX && got[2].number == 0x1p63 && got[3].number == 2);
  CHECK(got[4].length == 3 && !memcmp(got[4].string, "a\0b", 4) && got[5].length == 4);
  CHECK(!call("module.inner.double", given[3], got) && got[0].number == 4 && !call("echo", given[3], NULL));

  CHECK(says(call("missing", given[0], got), "missing is nil, not a function") && got[0].type == GPUTILE_NIL);
  CHECK(says(call("module.outer.f", given[0], got), "module.outer is nil, not a table"));
  CHECK(says(call("module.", given[0], got), "module. is nil") && says(call("module", given[0], got), "is a table"));
  CHECK(says(call("table.pack", given[0], got), "result 1 of table.pack is a table"));
  CHECK(says(call(NULL, given[0], got), "the name is NULL"));
  CHECK(says(call("echo", (gputile_value){.type = 77}, got), "argument 1 is 77"));
  CHECK(says(call("echo", (gputile_value){GPUTILE_STRING, .length = 1}, got), "argument 1 is NULL"));
  CHECK(says(call("echo", (gputile_value){.type = GPUTILE_ARRAY}, got), "is NULL"));
  CHECK(says(gputile_call(L, "echo", NULL, 1, got, 1), "arguments are NULL"));
  CHECK(says(gputile_call(L, "echo", given, 1, NULL, 1), "results are NULL"));
  CHECK(says(gputile_call(L, "echo", given, -1, got, 1), "from 0 to 32"));
  got[0].type = 77;
  CHECK(says(gputile_call(L, "echo", given, 1, got, COUNT_OF(got)), "from 0 to 32") && got[0].type == 77);
  CHECK(says(gputile_call(L, "echo", given, INT32_MAX, got, 1), "from 0 to 32"));
  CHECK(!call("string.len", (gputile_value){GPUTILE_STRING, .string = "rest"}, got) && got[0].integer == 0);
  CHECK(!call("string.len", (gputile_value){.type = GPUTILE_STRING}, got) && got[0].integer == 0);
}

static void count_release(void *count) { ++*(int *)count; }

static void arrays(void) {
  CHECK(runs("local double = gpu.kernel(function(a) assert(a[1] < 100, 'too large') a:store(1, a:load(1, 4) * 2) end)\n"
             "function twice(a) kept, view = a, a:slice(1, 2, 3) double:launch(1, a) return view end\n"
             "function sum(a) return a:sum() end\n"
             "function capture(a) graph = gpu.capture(function() a:fill(1) a:copy(a + a) end) graph:launch() end\n"
             "function make() made = gpu.arange(4, 'f32') return made end\n"
             "function fetch() return made:to 'cpu' end\n"
             "function is_made(a) return rawequal(a, made) end\n"
             "function free(a) a:free() end\n"
             "fused = gpu.fuse(function(a) a:copy(a * 3 + 1) return a + 1 end)"));
  float memory[] = {1, 2, 3, 4};
  int releases = 0;
  const int64_t length = 4;
  gputile_value frame = {GPUTILE_ARRAY, .array = {memory, "cpu", "f32", &length, NULL, 1, 0}, .release = count_release,
                         .context = &releases};
  gputile_value got;
  CHECK(!call("twice", frame, &got) && releases == 1 && memory[3] == 8);
  CHECK(got.type == GPUTILE_ARRAY && got.array.data == memory + 1 && got.array.shape[0] == 2);
  CHECK(!call("sum", got, &got) && got.number == 4 + 6);
  CHECK(fails("kept:fill(0)", "script:1: the host lent this f32 array of shape {4} for one call"));
  CHECK(fails("return view[1]", "for one call") && runs("kept:free() kept, view = nil collectgarbage()"));
  CHECK(!call("capture", frame, NULL) && releases == 2 && memory[0] == 2);
  memory[0] = 5;
  CHECK(fails("graph:launch()", "lent for one call") && fails("gpu.capture(function() graph:launch() end)", "lent"));
  CHECK(!call("fused", frame, &got) && memory[0] == 16 && ((float *)got.array.data)[0] == 17);
  CHECK(!call("free", frame, NULL) && releases == 4);

  // However a call fails, the memory comes back.
  memory[0] = 100;
  CHECK(says(call("twice", frame, &got), "too large") && releases == 5 && !gputile_sync(L));
  CHECK(call("error", frame, NULL) && call("missing", frame, NULL) && releases == 7);
  CHECK(gputile_call(L, "sum", (gputile_value[]){frame, {.type = 77}, frame}, 3, NULL, 0) && releases == 9);
  frame.array.flags = GPUTILE_READ_ONLY;
  CHECK(says(call("twice", frame, NULL), "read-only") && releases == 10);

  // A result goes back as the script's own array. With a shape of the host's, it is only memory on that device.
  CHECK(!gputile_call(L, "make", NULL, 0, &frame, 1) && !strcmp(frame.array.device, device));
  CHECK(!call("is_made", frame, &got) && got.integer);
  frame.array.shape = &length, frame.array.strides = NULL, frame.array.dtype = "f32";
  CHECK(!call("is_made", frame, &got) && !got.integer && !call("twice", frame, NULL));
  frame.release = count_release, frame.context = &releases;
  CHECK(!call("twice", frame, NULL) && releases == 11);
  CHECK(!gputile_call(L, "fetch", NULL, 0, &got, 1) && runs("made = nil collectgarbage()"));
  CHECK(((float *)got.array.data)[3] == 16);
  CHECK(!gputile_call(L, "collectgarbage", NULL, 0, NULL, 0));
  CHECK(runs("graph:free() collectgarbage() assert(gpu.memory('cpu').used == 0 and gpu.memory().used == 0)"));
}

static void foreign(void) {
  CHECK(runs("function check(mask) dofile('tests/module/masks.lua')(mask) end\n"
             "function clear(a) a:fill(0) end function sum(a) return a:sum() end"));
  unsigned char bytes[64 * 64];
  for (int i = 0; i < COUNT_OF(bytes); i++) bytes[i] = (unsigned char[]){255, 2, 0, 128, 1, 0, 254}[i % 7];
  int64_t shape[] = {64, 64};
  CHECK(!call("check", (gputile_value){GPUTILE_ARRAY, .array = {bytes, "cpu", "bool", shape, NULL, 2, 0}}, NULL));
  CHECK(bytes[0] == 255);

  int64_t strides[] = {0, 1};
  gputile_value got, repeated = {GPUTILE_ARRAY, .array = {bytes, "cpu", "u8", shape, strides, 2, 0}};
  shape[0] = shape[1] = 2;
  CHECK(says(call("clear", repeated, NULL), "read-only") && !call("sum", repeated, &got) && got.integer == 2 * 257);
  strides[0] = 1;
  CHECK(says(call("clear", repeated, NULL), "read-only"));
  strides[0] = 0, shape[0] = 1;
  CHECK(!call("clear", repeated, NULL) && !bytes[0]);
}

static void exits(void) {
  CHECK(gputile_run(L, "n = 1\nos.exit(3) n = 2", NULL) == GPUTILE_EXITED);
  CHECK(!strcmp(gputile_error(L), "script:2: the script called os.exit with status 3"));
  static const char *const scripts[] = {
      "os.exit(false, true)", "return pcall(os.exit, 1)", "pcall(os.exit, 1) n = 2",
      "coroutine.resume(coroutine.create(function() pcall(os.exit, 1) n = 2 end)) n = 2",
      "gpu.fuse(function(a) a:fill(2) os.exit(1) end)(gpu.ones(2)) n = 2"};
  for (int i = 0; i < COUNT_OF(scripts); i++) CHECK(gputile_run(L, subject = scripts[i], NULL) == GPUTILE_EXITED);
  CHECK(runs("os.exit() n = 2") && runs("pcall(os.exit, true) n = 2") && runs("os.exit(0) n = 2"));
  CHECK(fails("local = 1", "expected") && !*gputile_traceback(L));
  CHECK(gputile_call(L, "os.exit", NULL, 0, NULL, 0) == GPUTILE_EXITED &&
        runs("assert(n == 1 and not debug.gethook())"));
  CHECK(runs("last = setmetatable({}, { __gc = function() pcall(os.exit, 1) end })"));

  static const char *const variables[] = {"GPUTILE_BUNDLE", "GPUTILE_RECORD", "GPUTILE_BUNDLE_ARCH"};
  for (int i = 0; i < COUNT_OF(variables); i++) {
    setenv(subject = variables[i], "/nowhere/at all", true);
    CHECK(!gputile_open() && strstr(gputile_error(NULL), "/nowhere") && !*gputile_traceback(NULL));
    CHECK(gputile_run(NULL, "", NULL) && gputile_call(NULL, "print", NULL, 0, NULL, 0) && gputile_sync(NULL));
    unsetenv(variables[i]);
  }
}

static void tracebacks(void) {
  CHECK(!*gputile_traceback(L));
  CHECK(runs("local function inner(x) error(x) end\n"
             "function outer(x)\n"
             "  inner(x)\n"
             "end"));
  CHECK(call("outer", (gputile_value){GPUTILE_STRING, .string = "no", .length = GPUTILE_STRLEN}, NULL) &&
        runs("pcall(outer)"));
  CHECK(!strcmp(gputile_error(L), "script:1: no"));
  const char *traceback = gputile_traceback(L), *inner = strstr(traceback, "\n\tscript:1: in upvalue 'inner'\n");
  CHECK(!strncmp(traceback, "stack traceback:\n", 17) && inner && strstr(inner, "\n\tscript:3: in "));
  CHECK(!strstr(traceback, "in ?"));
  CHECK(fails("\ngpu.zeros(2):reshape(3)", "script:2: ") && strstr(gputile_traceback(L), "script:2: in main chunk"));
  CHECK(fails("\xef\xbb\xbf#!/usr/bin/env gputile\nerror 'no'", "script:2: no") && runs("#!") && runs("\xef\xbb\xbf"));
  const char *path = "/home/someone/projects/application/resources/scripts/effects/blur.lua";
  CHECK(says(gputile_run(L, "error 'no'", path), "/scripts/effects/blur.lua:1: no"));
  CHECK(runs("load(error)") && fails("local = 1", "expected") && !*gputile_traceback(L));
  CHECK(fails("outer(setmetatable({}, { __tostring = function() return 'shown' end }))", "shown"));
  CHECK(fails("outer(setmetatable({}, { __tostring = error }))", "is a table") && *gputile_traceback(L));
  CHECK(fails("local function f() return 1 + f() end f()", "stack overflow") && *gputile_traceback(L));
}

static char heard[256];

// Each piece ends with a bar.
static void hear(void *context, const char *text, size_t length) {
  size_t used = strlen(context);
  snprintf((char *)context + used, sizeof heard - used, "%.*s|", (int)length, text);
}

static bool has_heard(const char *text) {
  subject = heard;
  bool same = !strcmp(heard, text);
  if (same) *heard = 0;
  return same;
}

static void output(void) {
  CHECK(!gputile_set_output(L, hear, heard));
  CHECK(runs("local print = print\n"
             "function say(...) print(...) end\n"
             "speak = gpu.kernel(function(a) print('tile', a:load(1, 2)) end)"));
  CHECK(runs("say(1, nil, 'x', gpu.ones(1).shape) print() io.write 'a' io.stdout:write(2)"));
  CHECK(has_heard("1\tnil\tx\t{1}\n|\n|a|2|"));
  CHECK(runs("speak:launch(2, gpu.arange(2))") && !gputile_sync(L) && has_heard("tile\t{1, 2}\n|tile\t{1, 2}\n|"));
  CHECK(!gputile_set_output(L, NULL, NULL) && runs("io.write 'back ' print 'again'") && has_heard(""));
  CHECK(!gputile_set_output(L, hear, heard) && runs("speak:launch(1, gpu.ones(2, 'i32'))"));
  gputile_close(L);
  L = gputile_open();
  CHECK(has_heard("tile\t{1, 1}\n|"));
}

static void limit(void) {
  CHECK(!gputile_set_memory_limit(L, NULL, 4 << 20)); // before any GPU has been looked for
  CHECK(runs("function take(mebibytes) return gpu.empty(mebibytes << 20, 'u8') end held = take(3)"));
  CHECK(fails("take(2)", "arrays hold 3.0 MiB of its 4.0 MiB, which is the limit that the host has set"));
  CHECK(runs("for _ = 1, 20 do take(1) end held = nil take(4)"));
  CHECK(runs("assert(gpu.memory().peak == 4 << 20 and gpu.device().memory == 4 << 20)"));
  CHECK(runs("for size = 1, 9 do gpu.empty(size * 400000, { dtype = 'u8', device = 'cpu' }):free() end\n"
             "assert(gpu.memory('cpu').reserved < 5 << 20)"));
  // Tuning saves what its trials overwrite, for which garbage must make room.
  CHECK(runs("local out = take(1)\n"
             "collectgarbage 'stop' take(3)\n"
             "gpu.autotune({ 1, 2 }, function(_, a) a:fill(7) end)(out)\n"
             "collectgarbage 'restart' assert(out[1] == 7)"));
  CHECK(!gputile_set_memory_limit(L, device, 8 << 20) && runs("held = take(8)") && fails("take(1)", "limit"));
  CHECK(!gputile_set_memory_limit(L, device, 1) && runs("held:fill(1) gpu.empty(0)") &&
        fails("take(1)", "of its 1 byte,"));
  CHECK(!gputile_set_memory_limit(L, device, 0) && runs("take(9)"));
  CHECK(says(gputile_set_memory_limit(L, "abacus", 1), "not a device"));
}

// ---- Interrupts

static sem_t started;
static atomic_int urgent_signals;

static void count_signal(int number) { urgent_signals += number == SIGURG; }

static void *watch(void *unused) {
  while (sem_wait(&started)) continue;
  usleep(5000);
  if (!gputile_interrupt(L)) abort();
  return unused;
}

static int start_watch(lua_State *state) { return (void)state, sem_post(&started), 0; }

static int interrupt_self(lua_State *state) { return gputile_interrupt(state), 0; }

static int run_nested(lua_State *state) {
  lua_pushinteger(state, gputile_run(state, lua_tostring(state, 1), "nested"));
  return 1;
}

// Once the script has called start(), it is interrupted just once.
static bool is_stopped(const char *source) {
  pthread_t watchdog;
  subject = source;
  pthread_create(&watchdog, NULL, watch, NULL);
  int status = gputile_run(L, source, NULL);
  CHECK(status == GPUTILE_INTERRUPTED);
  pthread_join(watchdog, NULL);
  return strstr(gputile_error(L), "interrupted") && runs("assert(gpu.arange(8):sum() == 36)");
}

static void prepare_to_stop(void) {
  sem_init(&started, 0, 0);
  lua_register(L, "start", start_watch);
  lua_register(L, "nested", run_nested);
  // ThreadSanitizer holds a signal back until its thread calls the C library.
  CHECK(runs(getenv("SANITIZED") ? "function spin() while true do local _ = {} end end"
                                 : "function spin() while true do end end"));
}

static void interrupts(void) {
  // As a server might have them.
  sigset_t all;
  sigfillset(&all);
  sigdelset(&all, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &all, NULL);
  signal(SIGURG, count_signal);

  prepare_to_stop();
  CHECK(!gputile_interrupt(L) && !gputile_interrupt(NULL) && runs("for _ = 1, 100 do end"));
  CHECK(is_stopped("start()\nwhile true do pcall(spin) end"));
  CHECK(!strcmp(gputile_error(L), "script:1: interrupted") && strstr(gputile_traceback(L), "'spin'"));
  static const char *const endless[] = {
      "start() spin()",
      "start() return pcall(spin)",
      "start() while true do xpcall(spin, function() return 'interrupted' end) end",
      "start() local _ <close> = setmetatable({}, { __close = spin }) spin()",
      "start() coroutine.wrap(spin)()",
      "start() while true do coroutine.resume(coroutine.create(function() while true do pcall(spin) end end)) end",
      "start() coroutine.wrap(function() pcall(coroutine.wrap(error)) coroutine.wrap(spin)() end)()",
      "start() coroutine.wrap(function() pcall(coroutine.wrap(error)) spin() end)()",
      "start() table.sort({ 1, 2 }, spin)",
      "start() while true do nested 'spin()' end",
      "start() while true do pcall(gpu.softmax, gpu.ones(9)) end",
      "start() gpu.capture(spin)",
      "start() gpu.stream():run(spin)",
      "start() gpu.fuse(function(a) a:copy(a + 1) spin() end)(gpu.ones(4))",
      "start() gpu.grad(function(a) local b = a * a spin() return b:sum() end)(gpu.ones(4))",
  };
  for (int i = 0; i < COUNT_OF(endless); i++) CHECK(is_stopped(endless[i]));
  CHECK(urgent_signals == COUNT_OF(endless) + 1);

  CHECK(is_stopped("local c = coroutine.create(function()\n"
                   "  local _ <close> = setmetatable({}, { __close = spin }) coroutine.yield()\n"
                   "end)\n"
                   "coroutine.resume(c) start() coroutine.close(c)"));

  // A plan runs to its end with no hook, and the script is stopped after it.
  lua_register(L, "stop", interrupt_self);
  CHECK(fails("local fusion = require 'gpu.fusion'\n"
              "local source = 'return function() stop() hook = debug.gethook() or false end'\n"
              "fusion.observer = load(source, debug.getinfo(fusion.run).source)()\n"
              "pcall(gpu.fuse(function(a) return a + 1 end), gpu.ones(4)) spin()",
              "interrupted"));
  CHECK(runs("require('gpu.fusion').observer = nil assert(hook == false)"));

  // The trial is taken back.
  CHECK(is_stopped("a, n = gpu.zeros(4), 0\n"
                   "gpu.autotune({ 1, 2 }, function(_, x) x:fill(5) n = 1 start() spin() end)(a)"));
  CHECK(runs("assert(a[1] == 0 and n == 0)"));

  CHECK(runs("flag = gpu.zeros(1, { dtype = 'i32', device = 'cpu' })\n"
             "wait = gpu.kernel(function(a) while a:atomic_load(1) == 0 do end a[1] = 2 end)\n"
             "bystander = coroutine.wrap(function() while true do coroutine.yield(7) end end)"));
  CHECK(is_stopped("start() while true do bystander() end"));
  CHECK(is_stopped("start() wait:launch(1, flag)") && is_stopped("start() wait:launch(64, flag)"));
  CHECK(is_stopped("start() coroutine.wrap(function() while true do pcall(wait.launch, wait, 4, flag) end end)()"));
  CHECK(is_stopped("local a = flag:clone()\n"
                   "start() gpu.kernel(function() while a[1] >= 0 do a[1] = 1 - a[1] end end):launch(1)"));
  CHECK(runs("flag[1] = 1 wait:launch(1, flag) assert(flag[1] == 2)"));
  CHECK(runs("assert(debug.gethook() == nil)"));
}

static atomic_bool calm;

static void *rage(void *state) {
  for (unsigned i = 0; !calm; i++) {
    gputile_interrupt(state);
    usleep(i * 7919 % 97 * (i % 8 ? 2 : 100));
  }
  return NULL;
}

static void storm(void) {
  CHECK(runs("local step = gpu.fuse(function(a) return (a * 2 + 1):sum() end)\n"
             "local slope = gpu.grad(function(a) return (a * a):sum() end)\n"
             "local function work(a)\n"
             "  local x = a:to(gpu.device())\n"
             "  assert(step(x) == 24 and select(2, slope(x))[4] == 8 and gpu.matmul(x:reshape { 2, 2 }, x:reshape { 2, "
             "2 })[2][2] == 22)\n"
             "  assert(x:flip(1):sort()[1] == 1 and tostring(x):find '4')\n"
             "  return 1\n"
             "end\n"
             "function frame(a) return coroutine.wrap(work)(a) + work(a) end"));
  float memory[] = {1, 2, 3, 4};
  int releases = 0, stopped = 0;
  const int64_t length = 4;
  gputile_value got, frame = {GPUTILE_ARRAY, .array = {memory, "cpu", "f32", &length, NULL, 1, 0},
                              .release = count_release, .context = &releases};
  pthread_t thread;
  pthread_create(&thread, NULL, rage, L);
  for (int calls = 1; stopped < 200; calls++) {
    int status = call("frame", frame, &got);
    CHECK(status ? status == GPUTILE_INTERRUPTED && strstr(gputile_error(L), "interrupted") : got.integer == 2);
    CHECK(releases == calls);
    stopped += status != 0;
  }
  calm = true;
  pthread_join(thread, NULL);
  CHECK(!call("frame", frame, &got) && got.integer == 2);

  calm = false;
  pthread_create(&thread, NULL, rage, L);
  gputile_close(L);
  calm = true;
  pthread_join(thread, NULL);
  L = NULL;
}

static void own_hook(lua_State *state, lua_Debug *event) { (void)state, (void)event; }

static void own(void) {
  gputile_close(L);
  L = luaL_newstate();
  luaL_openlibs(L);
  luaL_requiref(L, "gpu", luaopen_gpu, true);
  CHECK(!gputile_interrupt(L) && !gputile_set_output(L, hear, heard));
  prepare_to_stop();
  lua_sethook(L, own_hook, LUA_MASKLINE, 0);
  CHECK(is_stopped("print(1) start() coroutine.wrap(spin)()") && has_heard("1\n|"));
  CHECK(lua_gethook(L) == own_hook && lua_gethookmask(L) == LUA_MASKLINE);
  CHECK(!call("nested",
              (gputile_value){GPUTILE_STRING, .string = "gpu.kernel(function() print(2) end):launch(1)",
                              .length = GPUTILE_STRLEN},
              NULL));
  CHECK(!gputile_sync(L) && has_heard("2\n|") && lua_gettop(L) == 1);
}

int main(int count, char **words) {
  static const struct {
    const char *name;
    void (*run)(void);
  } parts[] = {{"values", values}, {"arrays", arrays}, {"tracebacks", tracebacks},
               {"output", output}, {"limit", limit},   {"interrupts", interrupts},
               {"storm", storm},   {"own", own},       {"foreign", foreign},
               {"exits", exits}};
  device = getenv("GPUTILE_DEVICE");
  L = gputile_open();
  int part = 0;
  while (count == 2 && part < COUNT_OF(parts) && strcmp(words[1], parts[part].name) != 0) part++;
  if (count == 3)
    CHECK(!call("dofile", (gputile_value){GPUTILE_STRING, .string = words[2], .length = GPUTILE_STRLEN}, NULL));
  else if (count == 2 && part < COUNT_OF(parts))
    parts[part].run();
  else
    return 2;
  gputile_close(L);
  puts("ok");
  return 0;
}
