// What the files behind gputile.h share.
#pragma once

#include "gputile.h"
#include "module/array.h"

// ---- host.c

// The arguments of whichever function is running.
typedef struct Request {
  void (*work)(lua_State *L, const struct Request *request);
  const char *name, *text;
  const gputile_array *given;
  gputile_array *wanted;
  void (*release)(void *context);
  void *pointer;
} Request;

// Does the work in a protected call, and keeps its error for the host. Gives Lua's status.
int protect(lua_State *L, Request request, int results);
// Pops the traceback of the error that is on its way to the host, or nil if there is none.
void note_traceback(lua_State *L);
// Fails if the text is NULL.
const char *required(lua_State *L, const char *text, const char *what);
Device *device_named(lua_State *L, const char *id);
Strided check_description(lua_State *L, const gputile_array *given);
// Makes the array ready for the host to use, and describes it.
gputile_array hand_over(lua_State *L, const Array *array);
// The host knows only of its own stream, so where it takes over or hands over, the script's streams meet that one.
void join_all_streams(lua_State *L);

// ---- interrupts.c

// Makes the state known to gputile_interrupt, unless it is.
void interrupts_open(lua_State *L);
// After interrupts_open. As lua_pcall with no results, where errors get a traceback and gputile_interrupt can stop the
// call; `*stop` then says so. It leaves values of its own below the error.
typedef enum Stop { STOP_NONE, STOP_INTERRUPT, STOP_EXIT_SUCCESS, STOP_EXIT_FAILURE } Stop;
int call_interruptibly(lua_State *L, int arguments, Stop *stop);
// An os.exit that stops such a call, as an interrupt does.
int exit_script(lua_State *L);
bool is_interrupted(const Module *module);

// ---- output.c

// Replaces `print` with one that follows gputile_set_output.
void output_open(lua_State *L);
