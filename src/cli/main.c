// The gputile command: lua5.4's command line, with `gpu` loaded.
#include <errno.h>
#include <lauxlib.h>
#include <lualib.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/cli.h"
#include "gputile.h"

static const char usage[] =
    "usage: gputile [options] [script [args]]\n"
    "Runs " LUA_VERSION " with the gpu module loaded. With no script, opens a prompt.\n"
    "\n"
    "  -e CODE       run CODE\n"
    "  -l [G=]MOD    require MOD into the global MOD, or G\n"
    "  -i            open the prompt after the script\n"
    "  -v            show the version\n"
    "  -E            ignore LUA_INIT, LUA_PATH and LUA_CPATH\n"
    "  -W            show every Lua warning\n"
    "  --            stop reading options\n"
    "  -             stop reading options and run standard input\n"
    "  --device ID   run on this device: cpu, cuda:0, vulkan:0, ...\n"
    "  --check       look for mistakes in kernels, at a cost in speed\n"
    "  --dump WHAT   print each kernel's ir, cuda, ptx or glsl to standard error; ir:PASS is after that pass\n"
    "  --explain     say which of each kernel's lines are fast on a GPU, and why others are not\n"
    "  --profile     print calls, time and compile time by kernel at the end\n"
    "  --bundle FILE add the kernels that the script launches to FILE, to run them without NVRTC\n"
    "  --arch LIST   record or try a bundle for these GPUs, present or not, such as sm_80,sm_90a\n"
    "  --info        show the devices, the driver and NVRTC, and why one is missing\n"
    "  --help        show this\n";

typedef struct Action {
  char letter; // e, l or W
  const char *text;
} Action;

typedef struct Command {
  int count;
  char **words;
  int script; // the script's place among the words; `count` if there is none
  bool script_is_stdin, has_code, interactive, version, ignore_environment, info, help, profile;
  Action *actions; // in the order given
  int action_count;
} Command;

static bool refuse(const char *format, const char *word) {
  fputs("gputile: ", stderr);
  fprintf(stderr, format, word);
  fputs("\nRun 'gputile --help' for the options.\n", stderr);
  return false;
}

// The options that the module reads from the environment, where child processes find them too.
static const struct {
  const char *option, *variable;
} settings[] = {{"--device", "GPUTILE_DEVICE"},
                {"--dump", "GPUTILE_DUMP"},
                {"--bundle", "GPUTILE_RECORD"},
                {"--arch", "GPUTILE_BUNDLE_ARCH"}};

static bool names_dumps(const char *list) {
  static const char *const dumps[] = {"ir", "cuda", "ptx", "glsl", "spvasm"};
  for (size_t length; *list; list += length + (list[length] == ',')) {
    length = strcspn(list, ",");
    bool known = length > strlen("ir:") && !strncmp(list, "ir:", strlen("ir:")); // the compiler knows its passes
    for (size_t i = 0; i < sizeof dumps / sizeof *dumps; i++)
      known |= strlen(dumps[i]) == length && !strncmp(list, dumps[i], length);
    if (!known) return false;
  }
  return true;
}

static bool parse_setting(Command *command, int *at) {
  const char *word = command->words[*at];
  size_t length = strcspn(word, "=");
  for (size_t i = 0; i < sizeof settings / sizeof *settings; i++) {
    if (strlen(settings[i].option) != length || strncmp(word, settings[i].option, length) != 0) continue;
    const char *value = word[length] ? word + length + 1 : command->words[++*at];
    if (!value || !*value || *value == '-') return refuse("'%s' needs an argument", settings[i].option);
    if (!strcmp(settings[i].option, "--dump") && !names_dumps(value))
      return refuse("--dump takes ir, ir:PASS, cuda, ptx, glsl or spvasm, or several with commas, not '%s'", value);
    setenv(settings[i].variable, value, 1);
    return true;
  }
  return refuse("unrecognized option '%s'", word);
}

static bool parse(Command *command) {
  int at = 1;
  for (; at < command->count && command->words[at][0] == '-'; at++) {
    const char *word = command->words[at];
    if (!strcmp(word, "-")) {
      command->script_is_stdin = true;
      break;
    }
    if (!strcmp(word, "--")) {
      at++;
      break;
    }
    if (word[1] == 'e' || word[1] == 'l') {
      const char *text = word[2] ? word + 2 : command->words[++at];
      if (!text || (!word[2] && *text == '-')) return refuse("'%s' needs an argument", word);
      command->actions[command->action_count++] = (Action){word[1], text};
      command->has_code |= word[1] == 'e';
    } else if (!strcmp(word, "-W")) {
      command->actions[command->action_count++] = (Action){'W', NULL};
    } else if (!strcmp(word, "-i")) {
      command->interactive = command->version = true;
    } else if (!strcmp(word, "-v") || !strcmp(word, "--version")) {
      command->version = true;
    } else if (!strcmp(word, "-E")) {
      command->ignore_environment = true;
    } else if (!strcmp(word, "-h") || !strcmp(word, "--help")) {
      command->help = true;
    } else if (!strcmp(word, "--info")) {
      command->info = true;
    } else if (!strcmp(word, "--check")) {
      setenv("GPUTILE_CHECK", "1", 1);
    } else if (!strcmp(word, "--explain")) {
      setenv("GPUTILE_EXPLAIN", "1", 1);
    } else if (!strcmp(word, "--profile")) {
      setenv("GPUTILE_PROFILE", "1", 1);
      command->profile = true;
    } else if (!parse_setting(command, &at)) {
      return false;
    }
  }
  command->script = at;
  return true;
}

// Lua's warnings are off until -W or warn("@on"), as in lua5.4. The module's, which start with its name, are
// shown until warn("@off").
typedef struct Warnings {
  enum { SHOW_NONE, SHOW_MODULE, SHOW_ALL } level;
  bool midway, showing;
} Warnings;

static void on_warning(void *context, const char *piece, int continues) {
  Warnings *warnings = context;
  if (!warnings->midway) {
    if (!continues && *piece == '@') {
      if (!strcmp(piece, "@on")) warnings->level = SHOW_ALL;
      if (!strcmp(piece, "@off")) warnings->level = SHOW_NONE;
      return;
    }
    bool from_module = !strncmp(piece, "gputile", strlen("gputile"));
    warnings->showing = warnings->level >= (from_module ? SHOW_MODULE : SHOW_ALL);
    if (warnings->showing && !from_module) fputs("Lua warning: ", stderr);
  }
  warnings->midway = continues;
  if (warnings->showing) fprintf(stderr, "%s%s", piece, continues ? "" : "\n");
}

// These raise the error that ends the run.
static void check(lua_State *L, int status) {
  if (status != LUA_OK) lua_error(L);
}

static void run_code(lua_State *L, const char *code, const char *name) {
  check(L, luaL_loadbuffer(L, code, strlen(code), name));
  check(L, call_guarded(L, 0, 0));
}

// Standard input, if `path` is NULL.
static void run_file(lua_State *L, const char *path) {
  check(L, luaL_loadfile(L, path));
  check(L, call_guarded(L, 0, 0));
}

static void run_init(lua_State *L) {
  const char *name = getenv("LUA_INIT" LUA_VERSUFFIX) ? "=LUA_INIT" LUA_VERSUFFIX : "=LUA_INIT";
  const char *init = getenv(name + 1);
  if (!init) return;
  if (*init == '@')
    run_file(L, init + 1);
  else
    run_code(L, init, name);
}

// "module" or "global=module"
static void run_require(lua_State *L, const char *text) {
  size_t length = strcspn(text, "=");
  const char *global = lua_pushlstring(L, text, length);
  lua_getglobal(L, "require");
  lua_pushstring(L, text[length] ? text + length + 1 : text);
  check(L, call_guarded(L, 1, 1));
  lua_setglobal(L, global);
  lua_pop(L, 1);
}

// The script's arguments come from `arg`, which LUA_INIT and -e may have changed.
static void run_script(lua_State *L, const char *path) {
  check(L, luaL_loadfile(L, path));
  if (lua_getglobal(L, "arg") != LUA_TTABLE) luaL_error(L, "'arg' is not a table");
  int table = lua_gettop(L), count = (int)luaL_len(L, table);
  luaL_checkstack(L, count + 3, "too many arguments to script");
  for (int i = 1; i <= count; i++) lua_rawgeti(L, table, i);
  lua_remove(L, table);
  check(L, call_guarded(L, count, 0));
}

static void set_arg(lua_State *L, const Command *command) {
  int zero = command->script < command->count ? command->script : 0;
  lua_newtable(L);
  for (int i = 0; i < command->count; i++) {
    lua_pushstring(L, command->words[i]);
    lua_rawseti(L, -2, i - zero);
  }
  lua_setglobal(L, "arg");
}

static void report(const char *message) {
  fflush(stdout);
  fprintf(stderr, "gputile: %s\n", message);
}

// Saves the bundle that is being recorded, or drops it. False if saving fails.
static bool end_recording(lua_State *L, bool keep) {
  if (!getenv("GPUTILE_RECORD")) return true;
  if (!gputile_run(L, keep ? "require('gpu.core').end_recording(true)" : "require('gpu.core').end_recording(false)",
                   NULL))
    return true;
  if (keep) report(gputile_error(L));
  return false;
}

// os.exit, after the kernels that are queued. The upvalues are Lua's own, and whether the state must be closed.
static int wait_and_exit(lua_State *L) {
  lua_settop(L, 2);
  bool failed = gputile_sync(L);
  if (failed) report(gputile_error(L));
  bool succeeds = lua_isboolean(L, 1) ? lua_toboolean(L, 1) : !luaL_optinteger(L, 1, 0);
  failed |= !end_recording(L, succeeds && !failed);
  lua_pushvalue(L, lua_upvalueindex(1));
  if (failed)
    lua_pushboolean(L, false);
  else
    lua_pushvalue(L, 1);
  lua_pushboolean(L, lua_toboolean(L, 2) || lua_toboolean(L, lua_upvalueindex(2)));
  lua_call(L, 2, 0);
  return 0;
}

// A profile is printed as the state closes.
static void replace_exit(lua_State *L, bool profiling) {
  lua_getglobal(L, "os");
  lua_getfield(L, -1, "exit");
  lua_pushboolean(L, profiling);
  lua_pushcclosure(L, wait_and_exit, 2);
  lua_setfield(L, -2, "exit");
  lua_pop(L, 1);
}

static int run_command(lua_State *L) {
  const Command *command = lua_touserdata(L, 1);
  bool has_script = command->script < command->count;
  bool idle = !has_script && !command->has_code && !command->version && !command->info;
  bool prompts = command->interactive || (idle && isatty(STDIN_FILENO));

  luaL_checkversion(L);
  lua_pushboolean(L, command->ignore_environment);
  lua_setfield(L, LUA_REGISTRYINDEX, "LUA_NOENV");
  lua_gc(L, LUA_GCSTOP);
  luaL_openlibs(L);
  luaL_requiref(L, "gpu", luaopen_gpu, 1);
  set_arg(L, command);
  lua_gc(L, LUA_GCRESTART);
  lua_gc(L, LUA_GCGEN, 0, 0);

  if (command->version || prompts) puts("gputile " GPUTILE_VERSION " (" LUA_RELEASE ")");
  if (command->info) run_code(L, "print(gpu.info())", "=--info");
  replace_exit(L, command->profile);
  if (!command->ignore_environment) run_init(L);
  for (const Action *action = command->actions; action < command->actions + command->action_count; action++) {
    if (action->letter == 'e') run_code(L, action->text, "=(command line)");
    if (action->letter == 'l') run_require(L, action->text);
    if (action->letter == 'W') lua_warning(L, "@on", 0);
  }
  if (has_script) run_script(L, command->script_is_stdin ? NULL : command->words[command->script]);
  if (prompts)
    prompt_run(L);
  else if (idle)
    run_file(L, NULL);
  if (gputile_sync(L)) return luaL_error(L, "%s", gputile_error(L));
  return 0;
}

static bool run(Command *command) {
  lua_State *L = luaL_newstate();
  if (!L) {
    report("not enough memory");
    return false;
  }
  Warnings warnings = {.level = SHOW_MODULE};
  lua_setwarnf(L, on_warning, &warnings);
  lua_pushcfunction(L, run_command);
  lua_pushlightuserdata(L, command);
  bool ok = lua_pcall(L, 1, 0, 0) == LUA_OK;
  if (!ok) report(lua_isstring(L, -1) ? lua_tostring(L, -1) : "(error object is not a string)");
  ok &= end_recording(L, ok);
  lua_close(L);
  return ok;
}

// Each architecture gets a process, so that os.exit ends only its own run. A child returns here too, once it has run.
static bool run_for_each_arch(Command *command) {
  const char *list = getenv("GPUTILE_BUNDLE_ARCH");
  if (!list || !strchr(list, ',')) return run(command);
  if (command->script_is_stdin || command->interactive || (command->script == command->count && !command->has_code))
    return refuse("%s cannot be read once for each architecture: name a script", "standard input");
  for (size_t length; *list; list += length + (list[length] == ',')) {
    if (!(length = strcspn(list, ","))) continue;
    pid_t child = fork();
    if (!child) {
      char arch[128];
      snprintf(arch, sizeof arch, "%.*s", (int)length, list);
      setenv("GPUTILE_BUNDLE_ARCH", arch, 1);
      return run(command);
    }
    int status = 0;
    while (child > 0 && waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
    if (child < 0) report(strerror(errno));
    if (child < 0 || status) return false;
  }
  return true;
}

int main(int count, char **words) {
  Command command = {.count = count, .words = words, .actions = calloc((size_t)count, sizeof(Action))};
  bool ok =
      command.actions && parse(&command) && (command.help ? fputs(usage, stdout) >= 0 : run_for_each_arch(&command));
  free(command.actions);
  return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
