// A host that uses all of gputile.h, and prints what it sees for host_spec.lua to check.
#include <gputile.h>
#include <lauxlib.h>
#include <lualib.h>
#include <stdio.h>

static void count(void *counter) { ++*(int *)counter; }

static void report(lua_State *L, const char *step, int status) {
  printf("%s: %s\n", step, status ? gputile_error(L) : "ok");
}

static void without_the_lua_api(const char *device) {
  float pixels[2][4] = {{1, 2, 3, 0}, {4, 5, 6, 0}};
  const int64_t shape[] = {2, 3}, strides[] = {4, 1};
  gputile_array array = {pixels, "cpu", "f32", shape, strides, 2, 0}, seen;
  int releases = 0;
  char script[256];
  lua_State *L = gputile_open();

  report(L, "wrap", gputile_wrap(L, "image", &array, count, &releases));
  snprintf(script, sizeof script, "gpu.use '%s'; image[1] = image[2]:to '%s'; column = image:transpose()[3]", device,
           device);
  report(L, "run", gputile_run(L, script, NULL));
  printf("pixels: %g %g %g %g\n", pixels[0][0], pixels[0][1], pixels[0][2], pixels[0][3]);
  report(L, "describe", gputile_describe(L, "column", &seen));
  printf("column: %s %s %d %d %d %d\n", seen.device, seen.dtype, seen.ndim, (int)seen.shape[0], (int)seen.strides[0],
         seen.data == &pixels[0][2]);
  gputile_run(L, "image = nil; collectgarbage()", NULL);
  printf("releases with a view left: %d\n", releases);
  gputile_run(L, "column = nil; collectgarbage()", NULL);
  printf("releases with none: %d\n", releases);

  // Memory on the device, wrapped a second time and read-only.
  gputile_run(L, "own = gpu.array({7, 8}, 'i32')", NULL);
  gputile_describe(L, "own", &seen);
  seen.flags = GPUTILE_READ_ONLY;
  gputile_wrap(L, "alias", &seen, count, &releases);
  report(L, "read", gputile_run(L, "assert(alias[2] == 8 and alias.device == own.device)", NULL));
  report(L, "write", gputile_run(L, "alias[2] = 0", "frame"));
  report(L, "fused",
         gputile_run(L,
                     "local before, after = gpu.fuse(function()\n"
                     "  local before = alias * 2\n"
                     "  own:copy(own:flip(1) + alias)\n"
                     "  assert(alias[1] == 15)\n"
                     "  own:copy(own + alias:flip(1))\n"
                     "  return before + 1, alias + 1\n"
                     "end)()\n"
                     "assert(before[2] == 17 and after[1] == 31)",
                     NULL));
  report(L, "stream", gputile_set_stream(L, device, NULL));
  report(L, "launch", gputile_run(L, "gpu.kernel(function(a) assert(a[1] == 0, 'not zero') end):launch(1, own)", "k"));
  report(L, "sync", gputile_sync(L));

  array.data = (char *)pixels + 1;
  report(L, "misaligned", gputile_wrap(L, "image", &array, count, &releases));
  report(L, "missing", gputile_describe(L, "nothing", &seen));
  report(L, "syntax", gputile_run(L, "x = = 1", NULL));
  gputile_close(L);
  printf("releases at the end: %d\n", releases);
}

static void with_its_own_state(void) {
  int32_t values[] = {1, 2, 3};
  const int64_t length = 3;
  gputile_array array = {values, "cpu", "i32", &length, NULL, 1, 0}, seen;
  lua_State *L = luaL_newstate();
  luaL_openlibs(L);
  luaL_loadstring(L, "return (...):flip(1)");
  gputile_wrap(L, NULL, &array, NULL, NULL);
  lua_call(L, 1, 1);
  gputile_describe(L, NULL, &seen);
  printf("flipped: %d %d\n", *(int32_t *)seen.data, (int)seen.strides[0]);
  array.dtype = "int";
  gputile_wrap(L, NULL, &array, NULL, NULL);
  printf("stack: %d\n", lua_gettop(L));
  lua_close(L);
}

int main(int argc, char **argv) {
  if (argc != 2) return 2;
  without_the_lua_api(argv[1]);
  with_its_own_state();
  return 0;
}
