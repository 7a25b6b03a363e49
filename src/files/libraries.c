// Libraries that are opened on first use, since linking them would cost every program time and memory at its start.
#include <dlfcn.h>
#include <string.h>

#include "files/codecs.h"

void open_library(lua_State *L, const Library *library, void *functions) {
  // It is never closed, so opening it again only finds it.
  void *handle = NULL;
  for (const char *const *file = library->files; *file && !handle; file++)
    handle = dlopen(*file, RTLD_NOW | RTLD_LOCAL);
  if (!handle) codec_fail(L, "this format needs %s, which 'make deps' installs: %s", library->name, dlerror());
  for (int i = 0; library->functions[i]; i++) {
    void *address = dlsym(handle, library->functions[i]);
    if (!address) codec_fail(L, "%s is too old: it lacks %s", library->name, library->functions[i]);
    memcpy((char *)functions + i * sizeof address, &address, sizeof address);
  }
}
