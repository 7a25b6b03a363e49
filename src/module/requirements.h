#pragma once

#include <lua.h>

// Raises an error in any Lua but the one that gputile was built for. Until then no other call of Lua's API is safe.
void check_host_lua(lua_State *L);
// For a state that the library has just made. A message if an older Lua in the process has answered in place of the one
// that the library is linked with, and then the state may only be closed. Else NULL.
const char *clash_of_luas(lua_State *L);
