// A C host that lends its frame buffer to a script, a frame at a time. It logs what the script prints, caps its memory,
// and stops it if it hangs.
//
//   cc frame.c -pthread $(pkg-config --cflags --libs gputile) -o frame && ./frame
//
// `./frame ../photo/photo.lua` goes on to run the photo pipeline on the buffer, a frame for each press of Enter. Edit
// that file meanwhile, such as its defaults, and the next frame uses the new version.
#include <gputile.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { HEIGHT = 90, WIDTH = 150, PITCH = 160, CHANNELS = 4, FRAMES = 3 };
enum { PATIENCE = 60 }; // seconds, since a first frame compiles kernels

static const char script[] = "local paint = gpu.kernel(function(picture, time)\n"
                             "  local index = { gpu.bid(1), gpu.bid(2), 1 }\n"
                             "  local y = (index[1] - 1) * 16 + gpu.arange(16):reshape { 16, 1, 1 }\n"
                             "  local x = (index[2] - 1) * 16 + gpu.arange(16):reshape { 1, 16, 1 }\n"
                             "  picture:store(index, ((x ~ y) * gpu.arange(4):reshape { 1, 1, 4 } + time) % 256)\n"
                             "end)\n"
                             "function draw(frame, time)\n"
                             "  local picture <close> = gpu.empty(frame.shape, 'u8') -- on the GPU, if there is one\n"
                             "  paint:launch(picture:tiles { 16, 16, 4 }, picture, time)\n"
                             "  frame:copy(picture)\n"
                             "end\n"
                             "function hang() while true do end end\n";

static unsigned char pixels[HEIGHT][PITCH][CHANNELS]; // rows are padded, as a window system's often are

static int count_wrong(int time) {
  int wrong = 0;
  for (int y = 0; y < HEIGHT; y++)
    for (int x = 0; x < PITCH; x++)
      for (int c = 0; c < CHANNELS; c++)
        wrong += pixels[y][x][c] != (x < WIDTH ? (unsigned char)(((x + 1) ^ (y + 1)) * (c + 1) + time) : 0);
  return wrong;
}

static void log_text(void *file, const char *text, size_t length) { fwrite(text, 1, length, file); }

// ---- Calls with a deadline

// The lock keeps an interrupt that was meant for one call from reaching the next.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static time_t deadline;
static atomic_bool closing;

static void *watchdog(void *L) {
  for (; !closing; usleep(10000)) {
    pthread_mutex_lock(&lock);
    if (deadline && time(NULL) >= deadline) gputile_interrupt(L);
    pthread_mutex_unlock(&lock);
  }
  return NULL;
}

static void set_deadline(time_t when) {
  pthread_mutex_lock(&lock);
  deadline = when;
  pthread_mutex_unlock(&lock);
}

// The function gets the frame and one more argument.
static int call(struct lua_State *L, const char *function, gputile_value argument, int seconds) {
  const int64_t shape[] = {HEIGHT, WIDTH, CHANNELS}, strides[] = {(int64_t)PITCH * CHANNELS, CHANNELS, 1};
  gputile_array frame = {.data = pixels, .device = "cpu", .dtype = "u8", .shape = shape, .strides = strides, .ndim = 3};
  set_deadline(time(NULL) + seconds);
  int status =
      gputile_call(L, function, (gputile_value[]){{.type = GPUTILE_ARRAY, .array = frame}, argument}, 2, NULL, 0);
  set_deadline(0);
  return status;
}

// ---- A script that is being edited

// A version takes over only once it has made a frame, so a bad edit leaves the last good one running.
static const char developer[] = "function develop(frame, edited)\n"
                                "  local version = edited and dofile(edited) or photo\n"
                                "  draw(frame, 0)\n"
                                "  local colours = frame:slice(3, 1, 3)\n"
                                "  local image = colours:to(gpu.device().id)\n"
                                "  version.develop(image, image, version.defaults)\n"
                                "  gpu.show(colours:copy(image))\n"
                                "  photo = version\n"
                                "end\n";

static int develop_frames(struct lua_State *L, const char *path) {
  if (gputile_run(L, developer, "developer")) return 1;
  const gputile_value new_version = {.type = GPUTILE_STRING, .string = path, .length = GPUTILE_STRLEN},
                      same_version = {.type = GPUTILE_NIL};
  struct timespec seen = {0};
  for (int key = '\n', first = 1; key != EOF; key = getchar(), first = 0) {
    if (key != '\n') continue;
    struct stat file = {0};
    stat(path, &file); // if it has gone, dofile says so
    int edited = first || file.st_mtim.tv_sec != seen.tv_sec || file.st_mtim.tv_nsec != seen.tv_nsec;
    seen = file.st_mtim;
    if (call(L, "develop", edited ? new_version : same_version, PATIENCE)) {
      if (first) return 1;
      printf("%s\n%s\n", gputile_error(L), gputile_traceback(L));
      if (call(L, "develop", same_version, PATIENCE)) return 1;
    }
    const unsigned char *middle = pixels[HEIGHT / 2][WIDTH / 2];
    printf("The middle pixel is %d %d %d. Enter for a frame, Ctrl-D to end.\n", middle[0], middle[1], middle[2]);
    fflush(stdout);
  }
  return 0;
}

int main(int count, char **arguments) {
  struct lua_State *L = gputile_open();
  pthread_t thread;
  if (!L || pthread_create(&thread, NULL, watchdog, L)) return 1;
  int failed = gputile_set_output(L, log_text, stderr) || gputile_set_memory_limit(L, NULL, 64 << 20) ||
               gputile_run(L, script, "paint");
  failed = failed || call(L, "hang", (gputile_value){.type = GPUTILE_NIL}, 0) != GPUTILE_INTERRUPTED;
  int wrong = 0;
  for (int tick = 0; !failed && tick < FRAMES; tick++) {
    failed = call(L, "draw", (gputile_value){.type = GPUTILE_INTEGER, .integer = tick}, PATIENCE);
    wrong += count_wrong(tick); // where a real host would show the frame
  }
  if (!failed && count > 1) failed = develop_frames(L, arguments[1]);
  puts(failed ? gputile_error(L) : wrong ? "wrong pixels" : "ok");
  closing = true;
  pthread_join(thread, NULL);
  gputile_close(L);
  return failed || wrong;
}
