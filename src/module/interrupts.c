// gputile_interrupt, and the os.exit that works in the same way.
//
// Only a hook can stop a Lua loop. One that is always set halves Lua's speed, and setting one from another thread races
// with the interpreter; what Lua does allow is to set it from a signal handler. So the interrupter marks the state and
// signals its thread, whose handler sets the hook. CPU kernels look at the mark itself.
//
// The hook raises its error at each instruction of the user's until the host's call has ended, so that no pcall can
// outlast it. It lets the library's Lua run on, which is thus never cut short between two steps, and can tidy up.
#include <lualib.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>

#include "front/front.h"
#include "module/fusion/fusion.h"
#include "module/host.h"

// Their addresses are keys in the registry.
static const char INTERRUPTS_KEY = 0, RUNNING_KEY = 0, MESSAGE_KEY = 0, TRACEBACK_KEY = 0;

typedef enum Phase { PHASE_IDLE, PHASE_RUNNING, PHASE_INTERRUPTED } Phase;

// One for each state.
typedef struct Interrupts {
  struct Interrupts *next;
  _Atomic Phase phase;
  lua_State *main_thread;
  lua_State *_Atomic called;   // what the host passed to its outermost call
  lua_State *volatile running; // that, or the coroutine that has taken over
  pthread_t thread;            // unless it is idle
  Stop raised;                 // once that has its message and its traceback
} Interrupts;

// A call of the host's. A script may call the host, and that may call this state again, or another.
typedef struct Entry {
  Interrupts *interrupts;
  struct Entry *outer;
} Entry;

// Another thread cannot look in a state's registry, so the process has a list. The lock also keeps a thread that is
// being signalled inside its call.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Interrupts *states;
static struct sigaction earlier_action;

// With this model, reading it in a handler allocates nothing.
static _Thread_local Entry *volatile innermost __attribute__((tls_model("initial-exec")));
static _Thread_local bool hears_signal __attribute__((tls_model("initial-exec")));

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void drop_lock(void) { pthread_mutex_unlock(&lock); }
static void share_lock_with_children(void) { pthread_atfork(take_lock, drop_lock, drop_lock); }

bool is_interrupted(const Module *module) {
  return module->interrupts && module->interrupts->phase == PHASE_INTERRUPTED;
}

static void push_traceback(lua_State *L, int level) {
  static const char OURS[] = "\n\t[C]: in ?"; // a frame between the host and the script
  luaL_traceback(L, L, NULL, level);
  size_t length, tail = strlen(OURS);
  const char *text = lua_tolstring(L, -1, &length);
  while (length >= tail && !memcmp(text + length - tail, OURS, tail)) length -= tail;
  lua_pushlstring(L, text, memchr(text, '\n', length) ? length : 0);
  lua_remove(L, -2);
}

// ---- The hook

static void on_step(lua_State *L, lua_Debug *event);
static void stop_at_next_step(lua_State *L) { lua_sethook(L, on_step, LUA_MASKCOUNT, 1); }

// The first place is the one to tell of: the later ones are only where the script tried to go on.
static int raise_stop(lua_State *L, Interrupts *interrupts, Stop stop, int level, const char *message) {
  if (!interrupts->raised) {
    push_traceback(L, level);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &TRACEBACK_KEY);
    luaL_where(L, level);
    lua_pushstring(L, message);
    lua_concat(L, 2);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &MESSAGE_KEY);
    interrupts->raised = stop;
  }
  lua_rawgetp(L, LUA_REGISTRYINDEX, &MESSAGE_KEY);
  return lua_error(L);
}

static void raise_interrupted(lua_State *L, Interrupts *interrupts) {
  raise_stop(L, interrupts, STOP_INTERRUPT, 0, "interrupted");
}

int exit_script(lua_State *L) {
  lua_Integer status = lua_isboolean(L, 1) ? !lua_toboolean(L, 1) : luaL_optinteger(L, 1, 0);
  const char *message = lua_pushfstring(L, "the script called os.exit with status %I", status);
  Interrupts *interrupts = module_even_closed(L)->interrupts;
  if (interrupts->phase == PHASE_IDLE) return luaL_error(L, "%s", message); // the host has called Lua by itself
  interrupts->phase = PHASE_INTERRUPTED;
  stop_at_next_step(interrupts->called);
  stop_at_next_step(L);
  return raise_stop(L, interrupts, status ? STOP_EXIT_FAILURE : STOP_EXIT_SUCCESS, 1, message);
}

// Whether a call or a return goes on in the user's Lua.
static bool enters_script(lua_State *L, lua_Debug *event) {
  if (event->event == LUA_HOOKRET && !lua_getstack(L, 1, event)) return false;
  return lua_getinfo(L, "S", event) && *event->what != 'C' && !chunk_is_library(event->source);
}

void resume_interrupt(lua_State *L, const Module *module) {
  if (is_interrupted(module)) stop_at_next_step(L);
}

static void on_step(lua_State *L, lua_Debug *event) {
  const Module *module = module_even_closed(L);
  if (!is_interrupted(module)) { // a coroutine has it from an earlier interrupt
    lua_sethook(L, NULL, 0, 0);
    if (module->interrupts->phase == PHASE_INTERRUPTED) stop_at_next_step(L); // and the signal came just now
  } else if (event->event != LUA_HOOKCOUNT) {
    if (is_running_plan(module) || enters_script(L, event)) stop_at_next_step(L);
  } else if (lua_getinfo(L, "S", event) && chunk_is_library(event->source)) {
    // Planning may take seconds, and several times as long with a hook. resume_interrupt follows it.
    lua_sethook(L, on_step, is_running_plan(module) ? 0 : LUA_MASKCALL | LUA_MASKRET, 0);
  } else {
    raise_interrupted(L, module->interrupts);
  }
}

// ---- The signal

static void on_signal(int number, siginfo_t *details, void *context) {
  for (const Entry *entry = innermost; entry; entry = entry->outer) {
    if (entry->interrupts->phase != PHASE_INTERRUPTED) continue;
    stop_at_next_step(entry->interrupts->called);
    stop_at_next_step(entry->interrupts->running);
  }
  // Signals of one number merge, so this one may be the host's as well.
  if (earlier_action.sa_handler == SIG_DFL || earlier_action.sa_handler == SIG_IGN) return;
  if (earlier_action.sa_flags & SA_SIGINFO)
    earlier_action.sa_sigaction(number, details, context);
  else
    earlier_action.sa_handler(number);
}

// SIGURG is ignored by default, by debuggers too, and its handlers must already allow for one that means nothing.
static void install_handler(void) {
  struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK};
  sigaction(SIGURG, NULL, &earlier_action);
  action.sa_mask = earlier_action.sa_mask;
  sigaction(SIGURG, &action, NULL);
}

// One that is pending is delivered before this returns.
static void unblock_signal(void) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGURG);
  pthread_sigmask(SIG_UNBLOCK, &signals, NULL);
  hears_signal = true;
}

bool gputile_interrupt(lua_State *L) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, install_handler);
  take_lock();
  Interrupts *interrupts = states;
  while (interrupts && !(L && (interrupts->main_thread == L || interrupts->called == L))) interrupts = interrupts->next;
  Phase phase = PHASE_RUNNING;
  if (interrupts) atomic_compare_exchange_strong(&interrupts->phase, &phase, PHASE_INTERRUPTED);
  bool under_way = interrupts && phase != PHASE_IDLE;
  if (under_way) pthread_kill(interrupts->thread, SIGURG);
  drop_lock();
  return under_way;
}

// ---- Coroutines. Each has a hook of its own, so the handler must know which is running.

// The coroutine is on top of the stack of `L`, and is popped. The registry keeps it alive in case an error skips the
// switch back.
static void switch_to(lua_State *L, Interrupts *interrupts) {
  lua_State *coroutine = lua_tothread(L, -1);
  interrupts->running = coroutine;
  lua_rawsetp(L, LUA_REGISTRYINDEX, &RUNNING_KEY);
  atomic_signal_fence(memory_order_seq_cst);
  if (interrupts->phase == PHASE_INTERRUPTED) stop_at_next_step(coroutine);
}

// The upvalues of the functions below. Lua's own are called directly, which adds nothing to the depth of C calls.
enum { INTERRUPTS = 1, RESUME, CLOSE, COROUTINE };

// Calls Lua's coroutine.resume or coroutine.close on the whole stack.
static int enter_coroutine(lua_State *L, int upvalue) {
  Interrupts *interrupts = lua_touserdata(L, lua_upvalueindex(INTERRUPTS));
  lua_CFunction function = lua_tocfunction(L, lua_upvalueindex(upvalue));
  lua_State *coroutine = lua_tothread(L, 1);
  lua_Debug frame;
  bool is_active = coroutine && lua_status(coroutine) == LUA_OK && lua_getstack(coroutine, 0, &frame);
  if (!coroutine || is_active) return function(L); // which refuses
  lua_pushvalue(L, 1);
  switch_to(L, interrupts);
  int count = function(L);
  luaL_checkstack(L, 4, NULL);
  lua_pushthread(L);
  switch_to(L, interrupts);
  return count;
}

static int resume_coroutine(lua_State *L) { return enter_coroutine(L, RESUME); }
static int close_coroutine(lua_State *L) { return enter_coroutine(L, CLOSE); }

static int call_wrapped(lua_State *L) {
  lua_pushvalue(L, lua_upvalueindex(COROUTINE));
  lua_insert(L, 1);
  int count = resume_coroutine(L);
  if (lua_toboolean(L, -count)) return count - 1;
  int status = lua_status(lua_tothread(L, 1));
  if (status != LUA_OK && status != LUA_YIELD) close_coroutine(L); // which gives the error, or a later one
  if (status != LUA_ERRMEM && lua_type(L, -1) == LUA_TSTRING) {
    luaL_where(L, 1);
    lua_insert(L, -2);
    lua_concat(L, 2);
  }
  return lua_error(L);
}

static int wrap_coroutine(lua_State *L) {
  luaL_checktype(L, 1, LUA_TFUNCTION);
  for (int upvalue = INTERRUPTS; upvalue < COROUTINE; upvalue++) lua_pushvalue(L, lua_upvalueindex(upvalue));
  lua_State *coroutine = lua_newthread(L);
  lua_pushvalue(L, 1);
  lua_xmove(L, coroutine, 1);
  lua_pushcclosure(L, call_wrapped, COROUTINE);
  return 1;
}

// Replaces those functions of `coroutine` that are still Lua's own.
static void follow_coroutines(lua_State *L, Interrupts *interrupts) {
  static const luaL_Reg functions[] = {
      {"resume", resume_coroutine}, {"close", close_coroutine}, {"wrap", wrap_coroutine}};
  luaopen_coroutine(L);
  int standard = lua_gettop(L);
  luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
  if (lua_getfield(L, -1, LUA_COLIBNAME) != LUA_TTABLE) return;
  int library = lua_gettop(L);
  for (int i = 0; i < COUNT_OF(functions); i++, lua_settop(L, library)) {
    lua_getfield(L, standard, functions[i].name);
    lua_getfield(L, library, functions[i].name);
    if (!lua_rawequal(L, -1, -2)) continue;
    lua_pushlightuserdata(L, interrupts);
    lua_getfield(L, standard, "resume");
    lua_getfield(L, standard, "close");
    lua_pushcclosure(L, functions[i].func, CLOSE);
    lua_setfield(L, library, functions[i].name);
  }
}

// ---- States and calls

static int unlist(lua_State *L) {
  const Interrupts *interrupts = lua_touserdata(L, 1);
  take_lock();
  for (Interrupts **link = &states; *link; link = &(*link)->next) {
    if (*link != interrupts) continue;
    *link = interrupts->next;
    break;
  }
  drop_lock();
  return 0;
}

void interrupts_open(lua_State *L) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  Module *module = module_of(L);
  if (module->interrupts) return;
  pthread_once(&once, share_lock_with_children);
  luaL_checkstack(L, LUA_MINSTACK, NULL);
  int top = lua_gettop(L);
  // If memory has cut this short before, some of the functions of `coroutine` may have the record already.
  if (lua_rawgetp(L, LUA_REGISTRYINDEX, &INTERRUPTS_KEY) == LUA_TNIL) {
    push_finalized(L, sizeof(Interrupts), unlist);
    lua_pushvalue(L, -1);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &INTERRUPTS_KEY);
  }
  Interrupts *interrupts = lua_touserdata(L, -1);
  lua_pushthread(L);
  switch_to(L, interrupts); // the key is there from now on, so a switch cannot run out of memory
  follow_coroutines(L, interrupts);
  lua_settop(L, top);
  interrupts->main_thread = module->main_thread;
  take_lock();
  interrupts->next = states;
  module->interrupts = states = interrupts;
  drop_lock();
}

static int add_traceback(lua_State *L) {
  if (module_even_closed(L)->interrupts->raised)
    lua_rawgetp(L, LUA_REGISTRYINDEX, &TRACEBACK_KEY);
  else
    push_traceback(L, 1);
  note_traceback(L);
  return 1;
}

static bool become_idle(Interrupts *interrupts) {
  if (atomic_exchange(&interrupts->phase, PHASE_IDLE) != PHASE_INTERRUPTED) return false;
  // The signal has been sent once the lock is free, and must not go on to break a system call of the host's.
  take_lock();
  drop_lock();
  unblock_signal();
  interrupts->raised = STOP_NONE;
  return true;
}

// (function, arguments...). A script that ends with `return pcall(f)` has no step left at which to be stopped again.
static int call_to_the_end(lua_State *L) {
  lua_call(L, lua_gettop(L) - 1, 0);
  Interrupts *interrupts = module_even_closed(L)->interrupts;
  if (interrupts->phase == PHASE_INTERRUPTED) raise_interrupted(L, interrupts);
  lua_pushnil(L);
  note_traceback(L); // `load` passes its reader's error to the handler, and then catches it
  return 0;
}

int call_interruptibly(lua_State *L, int arguments, Stop *stop) {
  Module *module = module_even_closed(L);
  Interrupts *interrupts = module->interrupts;
  lua_Hook hook = lua_gethook(L);
  int mask = lua_gethookmask(L), count = lua_gethookcount(L), was_running = lua_gettop(L) - arguments;
  lua_rawgetp(L, LUA_REGISTRYINDEX, &RUNNING_KEY);
  lua_pushcfunction(L, add_traceback);
  lua_pushcfunction(L, call_to_the_end);
  lua_rotate(L, was_running, 3);
  if (!hears_signal) unblock_signal();
  lua_pushthread(L);
  switch_to(L, interrupts);

  Entry entry = {interrupts, innermost};
  atomic_signal_fence(memory_order_release);
  innermost = &entry;
  bool outermost = interrupts->phase == PHASE_IDLE;
  if (outermost) {
    interrupts->thread = pthread_self(), interrupts->called = L;
    interrupts->phase = PHASE_RUNNING;
  }
  int status = lua_pcall(L, arguments + 1, 0, was_running + 1);
  Stop reason = interrupts->raised ? interrupts->raised : STOP_INTERRUPT;
  bool was_asked = outermost ? become_idle(interrupts) : interrupts->phase == PHASE_INTERRUPTED;
  *stop = was_asked && status != LUA_OK ? reason : STOP_NONE;
  innermost = entry.outer;

  lua_pushvalue(L, was_running);
  switch_to(L, interrupts);
  if (outermost) interrupts->called = NULL;
  if (outermost && was_asked) {
    lua_sethook(L, hook, mask, count);
    watch_for_interrupts(module);
  }
  return status;
}
