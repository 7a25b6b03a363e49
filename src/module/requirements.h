#pragma once

#include <lua.h>

// Raises an error in any Lua but the one that gputile was built for. Until then no other call of Lua's API is safe.
void check_host_lua(lua_State *L);
