// Prints the microseconds of a gputile_call with two numbers and a string, and of one that lends an array too.
#include <gputile.h>
#include <stdio.h>
#include <time.h>

enum { TURNS = 25, CALLS = 4000 };

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

int main(void) {
  static unsigned char pixels[90][160][4];
  const int64_t shape[] = {90, 160, 4};
  gputile_value result, arguments[] = {{.type = GPUTILE_INTEGER},
                                       {GPUTILE_FLOAT, .number = 0.5},
                                       {GPUTILE_STRING, .string = "name", .length = 4},
                                       {GPUTILE_ARRAY, .array = {pixels, "cpu", "u8", shape, NULL, 3, 0}}};
  struct lua_State *L = gputile_open();
  if (!L || gputile_run(L, "function f(i, x, text, frame) return i * x + #text + (frame and #frame or 0) end", NULL))
    return 1;
  for (int count = 3; count <= 4; count++) {
    double best = 1;
    for (int turn = 0; turn < TURNS; turn++) {
      double start = now();
      for (int i = 0; i < CALLS; i++) {
        arguments[0].integer = i;
        if (gputile_call(L, "f", arguments, count, &result, 1) || result.number != i * 0.5 + 4 + (count - 3) * 90)
          return fprintf(stderr, "a wrong result: %s\n", gputile_error(L)), 1;
      }
      double each = (now() - start) / CALLS;
      if (each < best) best = each;
    }
    printf("%.3f\n", best * 1e6);
  }
  gputile_close(L);
  return 0;
}
