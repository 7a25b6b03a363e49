// A bundle as bytes. The checksum tells of damage, but the reader trusts no length for it.
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/embedded.h"
#include "runtime/bundle/contents.h"

static const char MAGIC[] = "gputile bundle\n"; // with its zero byte

enum { FORMAT = 1, CHECKSUM_AT = sizeof MAGIC, CHECKED_FROM = CHECKSUM_AT + 8, MOST_MULTIPROCESSORS = 1 << 16 };
enum { RECORD_GPU = 'G', RECORD_KERNEL = 'K', RECORD_NOTE = 'N' };

// Builds between releases share a version, but seldom the library's Lua and the prelude.
static const char *this_release(Arena *arena) {
  uint64_t hash = 0;
  for (const EmbeddedFile *file = embedded_files; file->path; file++)
    hash = XXH3_64bits_withSeed(file->bytes, file->length, hash);
  return arena_format(arena, "%s+%08" PRIx32, bundle_version, (uint32_t)hash);
}

static uint64_t checksum(const char *bytes, size_t length) {
  return XXH3_64bits(bytes + CHECKED_FROM, length - CHECKED_FROM);
}

// ---- Writing

static void set_number(char *to, uint64_t number, int width) {
  for (int i = 0; i < width; i++) to[i] = (char)(number >> 8 * i);
}

static void put_number(Text *to, uint64_t number, int width) {
  char bytes[sizeof number];
  set_number(bytes, number, width);
  text_add_bytes(to, bytes, (size_t)width);
}

static void put_key(Text *to, CacheKey key) { put_number(to, key.low, 8), put_number(to, key.high, 8); }

static void put_field(Text *to, Field field) {
  put_number(to, field.length, 4);
  text_add_bytes(to, field.bytes, field.length + 1);
}

static void put_text(Text *to, const char *text) { put_field(to, (Field){text, strlen(text)}); }

void bundle_write(const Bundle *bundle, Text *to) {
  text_add_bytes(to, MAGIC, sizeof MAGIC);
  put_number(to, 0, 8);
  put_number(to, FORMAT, 4);
  put_text(to, this_release(to->arena));
  for (int i = 0; i < bundle->gpus.count; i++) {
    put_number(to, RECORD_GPU, 1);
    put_text(to, bundle->gpus.items[i].arch);
    put_number(to, (uint64_t)bundle->gpus.items[i].multiprocessors, 4);
  }
  for (int i = 0; i < bundle->notes.count; i++) {
    put_number(to, RECORD_NOTE, 1);
    put_key(to, bundle->notes.items[i].key);
    put_text(to, bundle->notes.items[i].text);
  }
  for (int i = 0; i < bundle->kernels.count; i++) {
    const BundledKernel *kernel = &bundle->kernels.items[i];
    put_number(to, RECORD_KERNEL, 1);
    put_text(to, kernel->arch), put_text(to, kernel->name);
    put_key(to, kernel->digest), put_key(to, kernel->source);
    put_field(to, kernel->facts);
    put_text(to, kernel->traits), put_text(to, kernel->entry);
    put_field(to, kernel->binary), put_field(to, kernel->portable);
  }
  set_number(to->bytes + CHECKSUM_AT, checksum(to->bytes, to->length), 8);
}

void bundle_list_gpus(const Bundle *bundle, Text *text) {
  for (int i = 0; i < bundle->gpus.count; i++)
    text_add(text, "%s%s:%d", i ? "," : " ", bundle->gpus.items[i].arch, bundle->gpus.items[i].multiprocessors);
}

// ---- Reading

typedef struct Reader {
  Bundle *bundle;
  const char *name;
  const char *given; // the bytes, unless they are in the file
  int file;
  size_t length;
  const char *at, *end;
  int gpus, kernels, notes; // that the bundle had before
} Reader;

static _Noreturn void refuse(Reader *reader, const char *why) {
  arena_fail(&reader->bundle->arena, "cannot load the bundle %.1000s: %s", reader->name, why);
}

static const char *take(Reader *reader, size_t length) {
  if (length > (size_t)(reader->end - reader->at)) refuse(reader, "it is damaged: it ends too soon");
  return (reader->at += length) - length;
}

static uint64_t take_number(Reader *reader, int width) {
  const unsigned char *bytes = (const unsigned char *)take(reader, (size_t)width);
  uint64_t number = 0;
  for (int i = 0; i < width; i++) number |= (uint64_t)bytes[i] << 8 * i;
  return number;
}

static CacheKey take_key(Reader *reader) {
  uint64_t low = take_number(reader, 8);
  return (CacheKey){.low = low, .high = take_number(reader, 8)};
}

static Field take_field(Reader *reader) {
  size_t length = take_number(reader, 4);
  const char *bytes = take(reader, length);
  if (take_number(reader, 1)) refuse(reader, "it is damaged: a field does not end where it should");
  return (Field){bytes, length};
}

static const char *take_text(Reader *reader) { return take_field(reader).bytes; }

// One that a message may quote.
static const char *take_word(Reader *reader) {
  enum { LONGEST = 63 };
  Field word = take_field(reader);
  bool is_plain = word.length && word.length <= LONGEST;
  for (size_t i = 0; is_plain && i < word.length; i++) is_plain = word.bytes[i] > ' ' && word.bytes[i] <= '~';
  if (!is_plain) refuse(reader, "it is damaged: a name is not legible");
  return word.bytes;
}

static void read_header(Reader *reader) {
  Arena *arena = &reader->bundle->arena;
  const char *first = reader->at;
  if (reader->length < sizeof MAGIC || memcmp(take(reader, sizeof MAGIC), MAGIC, sizeof MAGIC) != 0)
    refuse(reader, "it is not one that gputile --bundle made");
  uint64_t sum = take_number(reader, 8), format = take_number(reader, 4);
  const char *release = take_word(reader), *own = this_release(arena);
  if (format != FORMAT || strcmp(release, own) != 0)
    refuse(reader,
           arena_format(arena, "gputile %s made it, in format %d, and this is %s, with format %d: record it anew",
                        release, (int)format, own, FORMAT));
  if (sum != checksum(first, reader->length)) refuse(reader, "it is damaged: its checksum is wrong");
}

// What an earlier bundle has brought is not added again.

static bool had_gpu(const Reader *reader, BundledGpu gpu) {
  for (int i = 0; i < reader->gpus; i++)
    if (gpus_equal(reader->bundle->gpus.items[i], gpu)) return true;
  return false;
}

static bool had_note(const Reader *reader, BundledNote note) {
  for (int i = 0; i < reader->notes; i++)
    if (notes_equal(reader->bundle->notes.items[i], note)) return true;
  return false;
}

static bool had_kernel(const Reader *reader, const BundledKernel *kernel) {
  for (int i = 0; i < reader->kernels; i++)
    if (kernels_equal(&reader->bundle->kernels.items[i], kernel)) return true;
  return false;
}

static void read_record(Reader *reader) {
  Bundle *bundle = reader->bundle;
  switch (take_number(reader, 1)) {
  case RECORD_GPU: {
    const char *arch = take_word(reader);
    uint64_t count = take_number(reader, 4);
    if (count < 1 || count > MOST_MULTIPROCESSORS) refuse(reader, "it is damaged: no GPU has so many multiprocessors");
    BundledGpu gpu = {arch, (int)count};
    if (!had_gpu(reader, gpu)) PUSH(&bundle->arena, bundle->gpus, gpu);
    break;
  }
  case RECORD_NOTE: {
    CacheKey key = take_key(reader);
    BundledNote note = {key, take_text(reader)};
    if (!had_note(reader, note)) PUSH(&bundle->arena, bundle->notes, note);
    break;
  }
  case RECORD_KERNEL: {
    BundledKernel kernel;
    kernel.arch = take_word(reader), kernel.name = take_text(reader);
    kernel.digest = take_key(reader), kernel.source = take_key(reader);
    kernel.facts = take_field(reader);
    kernel.traits = take_text(reader), kernel.entry = take_text(reader);
    kernel.binary = take_field(reader), kernel.portable = take_field(reader);
    if (!had_kernel(reader, &kernel)) PUSH(&bundle->arena, bundle->kernels, kernel);
    break;
  }
  default: refuse(reader, "it is damaged: a record is of no known kind");
  }
}

static void read_all(void *context) {
  Reader *reader = context;
  char *bytes = arena_alloc(&reader->bundle->arena, reader->length);
  if (reader->given) memcpy(bytes, reader->given, reader->length);
  for (size_t done = 0; !reader->given && done < reader->length;) {
    ssize_t count = read(reader->file, bytes + done, reader->length - done);
    if (count > 0)
      done += (size_t)count;
    else if (!count || errno != EINTR)
      refuse(reader, count ? strerror(errno) : "it has become shorter");
  }
  reader->at = bytes, reader->end = bytes + reader->length;
  read_header(reader);
  while (reader->at < reader->end) read_record(reader);
}

static bool add(Reader *reader, Error *error) {
  Bundle *bundle = reader->bundle;
  int gpus = bundle->gpus.count, kernels = bundle->kernels.count, notes = bundle->notes.count;
  reader->gpus = gpus, reader->kernels = kernels, reader->notes = notes;
  if (arena_run(&bundle->arena, read_all, reader, error)) return true;
  bundle->gpus.count = gpus, bundle->kernels.count = kernels, bundle->notes.count = notes;
  if (!gpus && !kernels && !notes) {
    arena_free(&bundle->arena);
    *bundle = (Bundle){0};
  }
  return false;
}

bool bundle_add_bytes(Bundle *bundle, const void *bytes, size_t length, const char *name, Error *error) {
  return add(&(Reader){.bundle = bundle, .name = name, .given = bytes, .length = length}, error);
}

bool bundle_add_file(Bundle *bundle, const char *path, Error *error) {
  char name[1000];
  snprintf(name, sizeof name, "'%.990s'", path);
  struct stat status;
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  const char *problem = file < 0 || fstat(file, &status) ? strerror(errno)
                        : !S_ISREG(status.st_mode)       ? "it is not a file"
                                                         : NULL;
  bool added =
      problem ? error_set(error, "cannot load the bundle %s: %s", name, problem)
              : add(&(Reader){.bundle = bundle, .name = name, .file = file, .length = (size_t)status.st_size}, error);
  if (file >= 0) close(file);
  return added;
}
