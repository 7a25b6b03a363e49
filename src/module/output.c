// gputile_set_output, for the script's own `print` and io.stdout. runtime/messages.c does the kernels'.
#include <lualib.h>
#include <stdio.h>

#include "module/host.h"
#include "runtime/messages.h"

static const char REDIRECTION_KEY = 0; // its address is a key in the registry

// The upvalue is the `print` that was there before.
static int print_to_output(lua_State *L) {
  const Output *output = &module_even_closed(L)->runtime.output;
  int count = lua_gettop(L);
  if (!output->write) {
    lua_pushvalue(L, lua_upvalueindex(1));
    lua_insert(L, 1);
    lua_call(L, count, 0);
    return 0;
  }
  luaL_Buffer line;
  luaL_buffinit(L, &line);
  for (int i = 1; i <= count; i++) {
    if (i > 1) luaL_addchar(&line, '\t');
    luaL_tolstring(L, i, NULL);
    luaL_addvalue(&line);
  }
  luaL_addchar(&line, '\n');
  output_write(output, luaL_buffaddr(&line), luaL_bufflen(&line));
  return 0;
}

void output_open(lua_State *L) {
  int top = lua_gettop(L);
  lua_pushglobaltable(L);
  lua_pushliteral(L, "print");
  lua_pushvalue(L, -1);
  if (lua_rawget(L, -3) == LUA_TFUNCTION && lua_tocfunction(L, -1) != print_to_output) {
    lua_pushcclosure(L, print_to_output, 1);
    lua_rawset(L, -3);
  }
  lua_settop(L, top);
}

// ---- io.stdout

typedef struct Redirection {
  luaL_Stream *handle; // which the registry keeps alive
  FILE *before, *file;
} Redirection;

static ssize_t write_file(void *output, const char *text, size_t length) {
  output_write(output, text, length);
  if (!((const Output *)output)->write) fflush(stdout);
  return (ssize_t)length;
}

static int end_redirection(lua_State *L) {
  Redirection *redirection = lua_touserdata(L, 1);
  if (!redirection->file) return 0;
  redirection->handle->f = redirection->before;
  fclose(redirection->file);
  return 0;
}

// Once, and until the state closes.
static void redirect_stdout(lua_State *L, Output *output) {
  if (lua_rawgetp(L, LUA_REGISTRYINDEX, &REDIRECTION_KEY) != LUA_TNIL) return;
  luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
  if (lua_getfield(L, -1, LUA_IOLIBNAME) != LUA_TTABLE) return;
  lua_getfield(L, -1, "stdout");
  luaL_Stream *handle = luaL_testudata(L, -1, LUA_FILEHANDLE);
  if (!handle || handle->f != stdout) return;
  lua_rawsetp(L, LUA_REGISTRYINDEX, handle);
  Redirection *redirection = push_finalized(L, sizeof *redirection, end_redirection);
  *redirection =
      (Redirection){handle, handle->f, fopencookie(output, "w", (cookie_io_functions_t){.write = write_file})};
  if (!redirection->file) fail(L, "not enough memory");
  setvbuf(redirection->file, NULL, _IONBF, 0);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &REDIRECTION_KEY);
  handle->f = redirection->file;
}

static void set_output(lua_State *L, const Request *request) {
  Output *output = &module_of(L)->runtime.output;
  output_open(L);
  redirect_stdout(L, output);
  *output = *(const Output *)request->pointer;
}

int gputile_set_output(lua_State *L, void (*write)(void *context, const char *text, size_t length), void *context) {
  return protect(L, (Request){.work = set_output, .pointer = &(Output){write, context}}, 0);
}
