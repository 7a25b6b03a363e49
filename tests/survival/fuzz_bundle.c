// libFuzzer's way into bundles; `make fuzz-readers` runs it. Each input gets a right checksum, which would else keep it
// from the rest of the reader. If it loads, bundle_user.lua runs on it, with the CPU in place of a later GPU.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "gputile.h"

enum { CHECKSUM_AT = 16, CHECKED_FROM = 24 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  setenv("GPUTILE_BUNDLE_ARCH", "sm_90:7", 1);
  struct lua_State *L = gputile_open();
  uint8_t *bytes = malloc(size + !size);
  if (!L || !bytes) abort();
  memcpy(bytes, data, size);
  uint64_t sum = size < CHECKED_FROM ? 0 : XXH3_64bits(bytes + CHECKED_FROM, size - CHECKED_FROM);
  for (int i = 0; i < 8 && size >= CHECKED_FROM; i++) bytes[CHECKSUM_AT + i] = (uint8_t)(sum >> 8 * i);
  bool refused = gputile_load_bundle(L, bytes, size);
  free(bytes);
  if (refused ? !strstr(gputile_error(L), "cannot load the bundle")
              : gputile_run(L, "loadfile 'tests/survival/bundle_user.lua' 'ask'", NULL)) {
    fprintf(stderr, "%s\n", gputile_error(L));
    abort();
  }
  gputile_close(L);
  return 0;
}
