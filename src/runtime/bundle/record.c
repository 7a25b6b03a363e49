// Making a bundle. A kernel is lowered when it is first launched, and built later with others, on several threads.
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/bundle/bundle.h"

enum { MOST_PENDING = 32 };

typedef struct Pending {
  Wanted wanted;
  BundledKernel kernel; // but for what is built; its texts are in the scratch
  bool is_optional;
} Pending;

typedef struct Recorder {
  Bundle bundle;
  char *path;
  int process; // a forked child has the same recording, and must not save it
  bool has_launched;
  Error failure; // the first, if it has a message
  int pending_count;
  Pending pending[MOST_PENDING];
} Recorder;

// ---- Adding to a bundle, inside its arena_run

static const char *kept_text(Bundle *bundle, const char *text) {
  return arena_copy(&bundle->arena, text, strlen(text) + 1);
}

static Field kept_field(Bundle *bundle, Field field) {
  char *bytes = arena_alloc(&bundle->arena, field.length + 1);
  return (Field){field.length ? memcpy(bytes, field.bytes, field.length) : bytes, field.length};
}

static bool has_kernel(const Bundle *bundle, const BundledKernel *kernel) {
  for (int i = 0; i < bundle->kernels.count; i++)
    if (kernels_equal(&bundle->kernels.items[i], kernel)) return true;
  return false;
}

static void keep_kernel(Bundle *bundle, BundledKernel kernel) {
  if (has_kernel(bundle, &kernel)) return;
  kernel.arch = kept_text(bundle, kernel.arch), kernel.name = kept_text(bundle, kernel.name);
  kernel.traits = kept_text(bundle, kernel.traits), kernel.entry = kept_text(bundle, kernel.entry);
  kernel.facts = kept_field(bundle, kernel.facts);
  kernel.binary = kept_field(bundle, kernel.binary), kernel.portable = kept_field(bundle, kernel.portable);
  PUSH(&bundle->arena, bundle->kernels, kernel);
}

static void keep_gpu(Bundle *bundle, BundledGpu gpu) {
  for (int i = 0; i < bundle->gpus.count; i++)
    if (gpus_equal(bundle->gpus.items[i], gpu)) return;
  PUSH(&bundle->arena, bundle->gpus, (BundledGpu){kept_text(bundle, gpu.arch), gpu.multiprocessors});
}

// One that is there already becomes the latest.
static void keep_note(Bundle *bundle, BundledNote note) {
  const char *text = NULL;
  BundledNote *notes = bundle->notes.items;
  for (int i = 0; i < bundle->notes.count && !text; i++) {
    if (!notes_equal(notes[i], note)) continue;
    text = notes[i].text;
    memmove(&notes[i], &notes[i + 1], (size_t)(--bundle->notes.count - i) * sizeof *notes);
  }
  PUSH(&bundle->arena, bundle->notes, (BundledNote){note.key, text ? text : kept_text(bundle, note.text)});
}

typedef struct Addition {
  Bundle *to;
  const Bundle *from;
} Addition;

static void keep_all(void *context) {
  Bundle *to = ((Addition *)context)->to;
  const Bundle *from = ((Addition *)context)->from;
  for (int i = 0; i < from->gpus.count; i++) keep_gpu(to, from->gpus.items[i]);
  for (int i = 0; i < from->kernels.count; i++) keep_kernel(to, from->kernels.items[i]);
  for (int i = 0; i < from->notes.count; i++) keep_note(to, from->notes.items[i]);
}

static bool merge(Bundle *to, const Bundle *from, Error *error) {
  return arena_run(&to->arena, keep_all, &(Addition){to, from}, error);
}

// ---- Starting

// A file that is missing or empty has nothing.
static bool read_earlier(Bundle *bundle, const char *path, Error *error) {
  struct stat status;
  if (stat(path, &status) ? errno == ENOENT : S_ISREG(status.st_mode) && !status.st_size) return true;
  if (bundle_add_file(bundle, path, error)) return true;
  error_append(error, "; to start a new bundle, delete that file or name another");
  return false;
}

// The caller frees it. A link is followed, and the script may change the working folder.
static char *absolute(const char *path) {
  char *whole = realpath(path, NULL), *folder = whole || *path == '/' ? NULL : getcwd(NULL, 0);
  if (!whole && asprintf(&whole, "%s%s%s", folder ? folder : "", folder ? "/" : "", path) < 0) whole = NULL;
  free(folder);
  return whole;
}

static int open_folder(char *path) {
  char *slash = strrchr(path, '/');
  if (!slash || slash == path) return open(slash ? "/" : ".", O_RDONLY | O_CLOEXEC);
  *slash = 0;
  int folder = open(path, O_RDONLY | O_CLOEXEC | O_DIRECTORY);
  *slash = '/';
  return folder;
}

static bool cannot_write(const Recorder *recorder, Error *error) {
  return error_set(error, "cannot write the bundle '%.1000s': %s", recorder->path, strerror(errno));
}

// So that a long script does not run in vain.
static bool check_folder(const Recorder *recorder, Error *error) {
  int folder = open_folder(recorder->path);
  bool writable = (folder >= 0 && !faccessat(folder, ".", W_OK, AT_EACCESS)) || cannot_write(recorder, error);
  if (folder >= 0) close(folder);
  return writable;
}

bool recorder_open(Runtime *runtime, const char *path, Error *error) {
  Recorder *recorder = runtime->recorder = calloc(1, sizeof *recorder);
  if (!recorder) return error_no_memory(error);
  recorder->process = getpid();
  recorder->path = absolute(path);
  if (!recorder->path)
    error_no_memory(error);
  else if (check_folder(recorder, error) && read_earlier(&recorder->bundle, path, error))
    return true;
  recorder_close(runtime, false, error);
  return false;
}

// ---- Recording

static void describe(void *context) {
  Pending *pending = context;
  Arena *arena = &pending->wanted.scratch;
  Compilation *compilation = &pending->wanted.compilation;
  const Program *program = compilation->program;
  bundle_write_source(arena, compilation);
  pending->kernel = (BundledKernel){.arch = compilation->arch,
                                    .name = program->kernel->name,
                                    .digest = program_digest(arena, program),
                                    .source = bundle_source_key(arena, compilation),
                                    .facts = {(const char *)compilation->facts, facts_bytes(program->kernel)},
                                    .traits = traits_of(arena, program, compilation->facts)};
}

static bool is_pending(const Recorder *recorder, const BundledKernel *kernel, bool is_optional) {
  for (const Pending *pending = recorder->pending; pending < recorder->pending + recorder->pending_count; pending++)
    if (kernels_equal(&pending->kernel, kernel) && (is_optional || !pending->is_optional)) return true;
  return false;
}

static bool add_pending(Device *device, const Program *program, const Facts *facts, bool is_optional, Error *error) {
  Recorder *recorder = device->runtime->recorder;
  if (recorder->pending_count == MOST_PENDING ||
      (recorder->pending_count && recorder->pending->wanted.compilation.device != device))
    recorder_build(device->runtime);
  Pending *pending = &recorder->pending[recorder->pending_count];
  Wanted *wanted = &pending->wanted;
  *pending = (Pending){.is_optional = is_optional};
  memcpy(&wanted->facts, facts, facts_bytes(program->kernel));
  wanted->compilation = (Compilation){.program = program, .facts = &wanted->facts, .device = device, .to_bundle = true};
  bool lowered = arena_run(&wanted->scratch, describe, pending, error);
  if (lowered && !has_kernel(&recorder->bundle, &pending->kernel) &&
      !is_pending(recorder, &pending->kernel, is_optional))
    recorder->pending_count++;
  else
    arena_free(&wanted->scratch);
  return lowered;
}

bool recorder_add(Device *device, const Program *program, const Facts *facts, Error *error) {
  Recorder *recorder = device->runtime->recorder;
  const Backend *chosen = device->runtime->chosen_gpu.backend;
  if (chosen && chosen != device->backend) return true;
  Bundle gpu = {.gpus = {&(BundledGpu){device->arch, device->multiprocessors}, 1, 1}};
  if (!merge(&recorder->bundle, &gpu, error)) return false;
  recorder->has_launched = true;
  if (program->source) return add_pending(device, program, facts, false, error);
  Facts usual, general;
  facts_to_record(program->kernel, facts, &usual, &general);
  if (!add_pending(device, program, &usual, false, error)) return false;
  if (program->checked)
    facts_to_record((program = program->checked)->kernel, facts, &usual, &general);
  else if (!memcmp(&usual, &general, facts_bytes(program->kernel)))
    return true;
  // It may need more shared memory than there is, and is then done without.
  return add_pending(device, program, &general, true, error) || !error->out_of_memory;
}

void recorder_build(Runtime *runtime) {
  Recorder *recorder = runtime->recorder;
  Wanted *all[MOST_PENDING];
  int count = recorder->pending_count;
  for (int i = 0; i < count; i++) all[i] = &recorder->pending[i].wanted;
  bool is_in_vain = *recorder->failure.message || recorder->process != getpid();
  if (count && !is_in_vain) compile_wanted(runtime, all, count);
  for (int i = 0; i < count && !is_in_vain; i++) {
    const Compilation *built = &all[i]->compilation;
    BundledKernel *kernel = &recorder->pending[i].kernel;
    kernel->entry = built->entry;
    kernel->binary = (Field){built->binary, built->binary_bytes};
    kernel->portable = (Field){built->portable, built->portable ? strlen(built->portable) : 0};
    bool kept = !all[i]->failed && merge(&recorder->bundle, &(Bundle){.kernels = {kernel, 1, 1}}, &all[i]->error);
    if (!kept && !recorder->pending[i].is_optional && !*recorder->failure.message)
      error_set(&recorder->failure, "cannot bundle the kernel %.100s: %.1900s", kernel->name, all[i]->error.message);
  }
  for (int i = 0; i < count; i++) arena_free(&all[i]->scratch);
  recorder->pending_count = 0;
}

bool recorder_note(Runtime *runtime, CacheKey key, const char *text, Error *error) {
  return merge(&runtime->recorder->bundle, &(Bundle){.notes = {&(BundledNote){key, text}, 1, 1}}, error);
}

const Bundle *recorder_contents(const Runtime *runtime) { return &runtime->recorder->bundle; }

// ---- Saving

typedef struct Saving {
  const Recorder *recorder;
  Bundle bundle;
} Saving;

static bool write_all(int file, const Text *bytes) {
  for (size_t done = 0; done < bytes->length;) {
    ssize_t count = write(file, bytes->bytes + done, bytes->length - done);
    if (count < 0 && errno != EINTR) return false;
    done += count < 0 ? 0 : (size_t)count;
  }
  return !fsync(file);
}

// By rename, so that a reader or a crash finds the old file or the new one.
static void replace_file(void *context) {
  Saving *saving = context;
  const Recorder *recorder = saving->recorder;
  Bundle *bundle = &saving->bundle;
  Arena *arena = &bundle->arena;
  int before = bundle->kernels.count;
  keep_all(&(Addition){bundle, &recorder->bundle});
  Text bytes = {.arena = arena}, gpus = {.arena = arena};
  bundle_write(bundle, &bytes);
  bundle_list_gpus(bundle, &gpus);
  const char *draft = arena_format(arena, "%s.%d.part", recorder->path, recorder->process);
  unlink(draft);
  int file = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE);
  struct stat old;
  if (file >= 0 && !stat(recorder->path, &old)) fchmod(file, old.st_mode & ACCESSPERMS);
  bool written = file >= 0 && write_all(file, &bytes);
  if ((file >= 0 && close(file)) || !written || rename(draft, recorder->path)) {
    cannot_write(recorder, arena->error);
    unlink(draft);
    arena_escape(arena);
  }
  fflush(stdout);
  fprintf(stderr, "gputile: %s has %d kernel%s, %d of them new, in %zu KB, for%s\n", recorder->path,
          bundle->kernels.count, bundle->kernels.count == 1 ? "" : "s", bundle->kernels.count - before,
          (bytes.length + 1023) >> 10, text_string(&gpus));
}

// Another process may have added to the file meanwhile, so it is read again, under a lock on its folder.
static bool save(Runtime *runtime, Error *error) {
  Recorder *recorder = runtime->recorder;
  recorder_build(runtime);
  if (*recorder->failure.message) return *error = recorder->failure, false;
  if (!recorder->has_launched)
    return error_set(error, "there is nothing to bundle, since no kernel ran on %s",
                     runtime->chosen_gpu.backend ? runtime->chosen_gpu.arch
                                                 : "a GPU: to record without one, name its architecture");
  int folder = open_folder(recorder->path);
  if (folder < 0) return cannot_write(recorder, error);
  while (flock(folder, LOCK_EX) && errno == EINTR) continue; // some file systems have no locks
  Saving saving = {.recorder = recorder};
  bool saved = read_earlier(&saving.bundle, recorder->path, error) &&
               arena_run(&saving.bundle.arena, replace_file, &saving, error);
  arena_free(&saving.bundle.arena);
  close(folder);
  return saved;
}

bool recorder_close(Runtime *runtime, bool keep, Error *error) {
  Recorder *recorder = runtime->recorder;
  if (!recorder) return true;
  bool done = !keep || recorder->process != getpid() || save(runtime, error);
  for (int i = 0; i < recorder->pending_count; i++) arena_free(&recorder->pending[i].wanted.scratch);
  arena_free(&recorder->bundle.arena);
  free(recorder->path);
  free(recorder);
  runtime->recorder = NULL;
  return done;
}
