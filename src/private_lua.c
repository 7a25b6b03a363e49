// What the Lua inside libgputile-private.so uses in place of some names of the C library's. See private_lua.mk.
#include <stdio.h>

// Debian compiles liblua.a for programs, so it looks for these variables beside its own code.
FILE *private_stdin, *private_stdout, *private_stderr;

__attribute__((constructor)) static void copy_files(void) {
  private_stdin = stdin, private_stdout = stdout, private_stderr = stderr;
}

// A module in C would be linked to the host's Lua, and call that with a state of this one.
void *private_dlopen(const char *path, int flags) {
  (void)path, (void)flags;
  return NULL;
}

const char *private_dlerror(void) { return "the Lua in libgputile-private.so cannot load modules in C"; }
