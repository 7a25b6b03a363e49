#include "vulkan/shaderc.h"

#include <dlfcn.h>
#include <string.h>
#include <sys/stat.h>

#include "runtime/environment.h"

enum { VULKAN_ENVIRONMENT = 0, VULKAN_1_2 = 1 << 22 | 2 << 12, SPIRV_1_5 = 0x10500, COMPUTE_STAGE = 2 };

static void *open_library(Error *error) {
  static const char *const names[] = {"libshaderc_shared.so.1", "libshaderc.so.1", "libshaderc_shared.so"};
  const char *chosen = environment("GPUTILE_SHADERC");
  error_set(error, "kernels for Vulkan are compiled by shaderc: install it, as from conda-forge, and set "
                   "GPUTILE_SHADERC to its library");
  for (int i = 0; i < (chosen ? 1 : COUNT_OF(names)); i++) {
    void *library = dlopen(chosen ? chosen : names[i], RTLD_NOW | RTLD_LOCAL);
    if (library) return library;
    const char *why = dlerror();
    if (why && (chosen || why[0] == '/')) error_append(error, ". One does not load: %.500s", why);
  }
  return NULL;
}

bool shaderc_load(Shaderc *shaderc, Error *error) {
  if (shaderc->options) return true;
  void *library = open_library(error), *symbol;
  if (!library) return false;
#define X(result, name, parameters) \
  if (!(symbol = dlsym(library, "shaderc_" #name))) return error_append(error, ". One lacks shaderc_" #name), false; \
  memcpy(&shaderc->name, &symbol, sizeof symbol);
  SHADERC_FUNCTIONS(X)
#undef X
  Dl_info place;
  struct stat file;
  shaderc->path = dladdr(symbol, &place) ? place.dli_fname : "";
  if (!stat(shaderc->path, &file)) shaderc->stamp = (uint64_t)file.st_size << 32 ^ (uint64_t)file.st_mtime;
  if (!shaderc->compiler) shaderc->compiler = shaderc->compiler_initialize();
  if (!shaderc->compiler || !(shaderc->options = shaderc->compile_options_initialize())) return error_no_memory(error);
  shaderc->compile_options_set_target_env(shaderc->options, VULKAN_ENVIRONMENT, VULKAN_1_2);
  shaderc->compile_options_set_target_spirv(shaderc->options, SPIRV_1_5);
  return true;
}

void shaderc_close(Shaderc *shaderc) {
  if (shaderc->options) shaderc->compile_options_release(shaderc->options);
  if (shaderc->compiler) shaderc->compiler_release(shaderc->compiler);
}

typedef struct Outcome {
  Arena *arena;
  const Shaderc *shaderc;
  void *result;
  char *product;
  size_t bytes;
} Outcome;

static void take_product(void *context) {
  Outcome *outcome = context;
  const Shaderc *shaderc = outcome->shaderc;
  if (shaderc->result_get_compilation_status(outcome->result))
    arena_fail(outcome->arena, "internal error: shaderc refused a kernel: %.1800s",
               shaderc->result_get_error_message(outcome->result));
  outcome->bytes = shaderc->result_get_length(outcome->result);
  outcome->product = arena_alloc(outcome->arena, outcome->bytes + 1);
  memcpy(outcome->product, shaderc->result_get_bytes(outcome->result), outcome->bytes);
}

char *shaderc_compile(Arena *arena, const Shaderc *shaderc, const char *source, bool as_text, size_t *bytes) {
  Outcome outcome = {.arena = arena, .shaderc = shaderc};
  outcome.result = (as_text ? shaderc->compile_into_spv_assembly : shaderc->compile_into_spv)(
      shaderc->compiler, source, strlen(source), COMPUTE_STAGE, "kernel.comp", "main", shaderc->options);
  if (!outcome.result) error_no_memory(arena->error), arena_escape(arena);
  bool taken = arena_run(arena, take_product, &outcome, arena->error);
  shaderc->result_release(outcome.result);
  if (!taken) arena_escape(arena);
  *bytes = outcome.bytes;
  return outcome.product;
}
