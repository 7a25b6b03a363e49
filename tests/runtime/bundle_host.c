// bundle_host BUNDLE SOURCE: loads the bundle from memory, which it then spoils, and runs the source.
#include <stdio.h>
#include <string.h>

#include "gputile.h"

int main(int count, char **words) {
  static char bytes[1 << 22];
  FILE *file = count == 3 ? fopen(words[1], "rb") : NULL;
  if (!file) return 2;
  size_t size = fread(bytes, 1, sizeof bytes, file);
  fclose(file);
  struct lua_State *L = gputile_open();
  if (gputile_load_bundle(L, NULL, 0)) puts(gputile_error(L));
  if (gputile_load_bundle(L, bytes, size - 1)) puts(gputile_error(L));
  int failed = gputile_load_bundle(L, bytes, size);
  memset(bytes, 0, size);
  failed = failed || gputile_run(L, words[2], "elsewhere");
  if (failed) puts(gputile_error(L));
  gputile_close(L);
  return failed;
}
