// gpu.cuda: a kernel that the user wrote in CUDA C. It is a Program like any other, whose plan comes from the
// signature.
#include <ctype.h>
#include <string.h>

#include "cuda/cuda.h"
#include "module/kernel.h"

static const char CUDA[] = "gpu.cuda"; // its address tags the userdata, and keys the metatable in the registry

enum { FIRST_ARGUMENT = 3, MOST_THREADS = 1024, MOST_DEPTH = 64, MOST_BLOCKS_ACROSS = 65535, MOST_SHARED = 1 << 20 };

typedef struct CudaKernel {
  const void *tag;
  Arena arena;
  Kernel kernel;
  Plan plan;
  Program program; // zeroed once it has been collected
} CudaKernel;

// ---- The signature

// The driver takes parameters on trust, so the compiler is asked whether the signature is true. A pointer to a number
// must agree in size and kind; one to anything else, such as void or float4, is the kernel's own business.
#define WRONG_SIGNATURE "the signature does not fit: "
static const char SIGNATURE_CHECK[] =
    "\n#line 1 \"signature\"\n"
    "namespace gputile_signature {\n"
    "template <class T> struct Number { enum { kind = 0, bytes = 0 }; };\n"
    "#define GPUTILE_NUMBER(T, K) template <> struct Number<T> { enum { kind = K, bytes = sizeof(T) }; };\n"
    "#define GPUTILE_INTEGER(T) GPUTILE_NUMBER(signed T, 1) GPUTILE_NUMBER(unsigned T, 1)\n"
    "GPUTILE_NUMBER(bool, 1) GPUTILE_NUMBER(char, 1) GPUTILE_NUMBER(float, 2) GPUTILE_NUMBER(double, 2)\n"
    "GPUTILE_INTEGER(char) GPUTILE_INTEGER(short) GPUTILE_INTEGER(int)\n"
    "GPUTILE_INTEGER(long) GPUTILE_INTEGER(long long)\n"
    "template <class T> struct Number<const T> : Number<T> {};\n"
    "template <class T> __device__ constexpr bool agrees(int kind, int bytes) {\n"
    "  return !Number<T>::kind || (Number<T>::kind == kind && Number<T>::bytes == bytes);\n"
    "}\n"
    "template <class T> struct Parameter {\n"
    "  __device__ static constexpr bool is(bool pointer, int kind, int bytes) {\n"
    "    return !pointer && sizeof(T) == bytes && agrees<T>(kind, bytes);\n"
    "  }\n"
    "};\n"
    "template <class T> struct Parameter<T *> {\n"
    "  __device__ static constexpr bool is(bool pointer, int kind, int bytes) { return pointer && agrees<T>(kind, "
    "bytes); }\n"
    "};\n"
    "template <class... T> struct List {\n"
    "  static constexpr int count = sizeof...(T);\n"
    "  __device__ static constexpr bool is(int index, bool pointer, int kind, int bytes) {\n"
    "    const bool each[] = {Parameter<T>::is(pointer, kind, bytes)..., true};\n"
    "    return each[index < count ? index : count];\n"
    "  }\n"
    "};\n"
    "template <class... T> __device__ List<T...> list_of(void (*)(T...));\n"
    "}\n";

typedef struct SignatureEntry {
  DType dtype;
  bool pointer, constant;
} SignatureEntry;

// Such as "f32*", "const f32 *" or "i32".
static SignatureEntry check_entry(lua_State *L, int place) {
  const char *text = lua_type(L, -1) == LUA_TSTRING ? lua_tostring(L, -1) : "";
  SignatureEntry entry = {.constant = !strncmp(text, "const ", strlen("const "))};
  text += entry.constant ? strlen("const ") : 0;
  size_t length = strcspn(text, " *");
  const char *rest = text + length + strspn(text + length, " ");
  entry.pointer = !strcmp(rest, "*");
  bool known = dtype_parse(lua_pushlstring(L, text, length), &entry.dtype) &&
               (entry.pointer || (!*rest && !dtype_is_complex(entry.dtype)));
  lua_pop(L, 1);
  if (!known)
    fail(L, "entry %d of the signature is %s: write a dtype such as \"i32\" for a number, or \"f32*\" for an array",
         place, show_value(L, -1));
  return entry;
}

typedef struct Definition {
  CudaKernel *cuda;
  const char *source, *name;
  int count;
  SignatureEntry entries[MAX_ARRAYS];
} Definition;

static void define(void *context) {
  const Definition *definition = context;
  CudaKernel *cuda = definition->cuda;
  Arena *arena = &cuda->arena;
  Kernel *kernel = &cuda->kernel;
  Text source = {.arena = arena};
  kernel->name = arena_format(arena, "%s", definition->name);
  text_add(&source, "%s%stypedef decltype(gputile_signature::list_of(&%s)) gputile_list;\n", definition->source,
           SIGNATURE_CHECK, kernel->name);
  text_add(&source, "static_assert(gputile_list::count == %d, \"" WRONG_SIGNATURE "it has %d entries\");\n",
           definition->count, definition->count);
  for (int i = 0; i < definition->count; i++) {
    SignatureEntry entry = definition->entries[i];
    text_add(&source, "static_assert(gputile_list::is(%d, %d, %d, %d), \"" WRONG_SIGNATURE "entry %d is %s%s\");\n", i,
             entry.pointer, entry.dtype == DTYPE_F32 || entry.dtype == DTYPE_F64 ? 2 : 1, dtype_bytes(entry.dtype),
             i + 1, dtype_name(entry.dtype), entry.pointer ? "*" : "");
    PUSH(arena, cuda->plan.parameters,
         (Parameter){entry.pointer ? PARAMETER_DATA : PARAMETER_NUMBER,
                     entry.pointer ? kernel->arrays.count : kernel->numbers.count, 0});
    const char *name = arena_format(arena, "argument %d", i + 1);
    if (entry.pointer)
      PUSH(arena, kernel->arrays, (ArrayParameter){.dtype = entry.dtype, .name = name, .written = !entry.constant});
    else
      PUSH(arena, kernel->numbers, (NumberParameter){entry.dtype, name});
  }
  cuda->program =
      (Program){.kernel = kernel, .language = &cuda_backend, .source = text_string(&source), .plan = &cuda->plan};
}

// What is wrong with the signature or the name is said plainly; for the rest there is NVRTC's log.
static _Noreturn void fail_to_compile(lua_State *L, const CudaKernel *cuda, const Error *error) {
  const char *first = strstr(error->message, ": error");
  const char *line = first ? memrchr(error->message, '\n', (size_t)(first - error->message)) : NULL;
  if (!line || strncmp(line, "\nsignature", strlen("\nsignature")) != 0) fail_with(L, error);
  const char *wrong = memmem(first, strcspn(first, "\n"), WRONG_SIGNATURE, strlen(WRONG_SIGNATURE));
  if (!wrong) fail(L, "the source has no one __global__ function '%s':%s", cuda->kernel.name, line);
  wrong += strlen(WRONG_SIGNATURE);
  fail(L, "the signature does not match the parameters of '%s': %.*s, unlike them", cuda->kernel.name,
       (int)strcspn(wrong, "\"\n"), wrong);
}

static int gpu_cuda(lua_State *L) {
  if (lua_type(L, 1) != LUA_TSTRING || lua_type(L, 2) != LUA_TSTRING || !lua_istable(L, 3))
    fail(L, "gpu.cuda takes the source, the kernel's name and its signature, as in {\"f32*\", \"i32\"}");
  Definition definition = {.source = lua_tostring(L, 1), .name = lua_tostring(L, 2), .count = (int)lua_rawlen(L, 3)};
  if (strlen(definition.source) != lua_rawlen(L, 1)) fail(L, "the source has a zero byte");
  for (size_t i = 0; i == 0 || i < lua_rawlen(L, 2); i++)
    if (!isalnum((unsigned char)definition.name[i]) && (!definition.name[i] || !strchr("_:<>, -", definition.name[i])))
      fail(L, "%s is not the name of a function, such as \"scale\" or \"scale<float>\"", show_value(L, 2));
  if (lua_rawlen(L, 3) > MAX_ARRAYS) fail(L, "a signature has at most %d entries", MAX_ARRAYS);
  for (int i = 0; i < definition.count; i++) {
    lua_rawgeti(L, 3, i + 1);
    definition.entries[i] = check_entry(L, i + 1);
    lua_pop(L, 1);
  }

  Device *device = current_device(L);
  CudaKernel *cuda = definition.cuda = lua_newuserdatauv(L, sizeof *cuda, 0);
  *cuda = (CudaKernel){.tag = CUDA};
  lua_rawgetp(L, LUA_REGISTRYINDEX, CUDA);
  lua_setmetatable(L, -2);
  Error error;
  if (!arena_run(&cuda->arena, define, &definition, &error)) fail_with(L, &error);
  cuda->program.runtime = device->runtime;
  if (device_is_cuda(device) && !device->ops->prepare(device, &(Launch){.program = &cuda->program}, &error))
    fail_to_compile(L, cuda, &error);
  return 1;
}

// ---- Launching

// Takes the value on top of the stack.
static void read_threads(lua_State *L, unsigned threads[GRID_RANK]) {
  int64_t sides[MAX_RANK], total = 1;
  int rank = check_list(L, -1, "block", sides);
  bool fits = rank >= 1 && rank <= GRID_RANK;
  for (int axis = 0; fits && axis < GRID_RANK; axis++) {
    int64_t side = axis < rank ? sides[axis] : 1;
    fits = side >= 1 && side <= (axis == 2 ? MOST_DEPTH : MOST_THREADS) && (total *= side) <= MOST_THREADS;
    threads[axis] = (unsigned)side;
  }
  if (!fits)
    fail(L, "block is %s, and must be one to three counts of threads, at most %d in all and %d along the third",
         show_list(L, rank, sides), MOST_THREADS, MOST_DEPTH);
}

static void read_setting(lua_State *L, void *context) {
  Launch *launch = context;
  const char *key = lua_type(L, -2) == LUA_TSTRING ? lua_tostring(L, -2) : "";
  if (!strcmp(key, "block")) {
    read_threads(L, launch->threads);
  } else if (!strcmp(key, "shared")) {
    int64_t bytes = check_integer(L, -1, key);
    if (bytes < 0 || bytes > MOST_SHARED) fail(L, "a block cannot have %lld bytes of shared memory", (long long)bytes);
    launch->shared_bytes = (unsigned)bytes;
  } else {
    fail(L, "unknown key %s: this grid holds one to three counts of blocks, block= and shared=", show_value(L, -2));
  }
}

static void read_arguments(lua_State *L, const CudaKernel *cuda, Arguments *arguments) {
  const Kernel *kernel = &cuda->kernel;
  int count = cuda->plan.parameters.count, given = lua_gettop(L) - FIRST_ARGUMENT + 1;
  if (given != count) fail(L, "'%s' takes %d arguments after the grid, not %d", kernel->name, count, given);
  arguments->array_count = kernel->arrays.count;
  arguments->number_count = kernel->numbers.count;
  for (int i = 0; i < count; i++) {
    Parameter parameter = cuda->plan.parameters.items[i];
    int at = FIRST_ARGUMENT + i;
    if (parameter.kind == PARAMETER_NUMBER) {
      DType dtype = kernel->numbers.items[parameter.index].dtype;
      if (lua_type(L, at) != LUA_TNUMBER && !lua_isboolean(L, at))
        fail(L, "argument %d must be a number for the signature's %s, not %s", i + 1, dtype_name(dtype),
             show_value(L, at));
      scalar_write(dtype, check_scalar(L, at, dtype), &arguments->numbers[parameter.index]);
      continue;
    }
    DType dtype = kernel->arrays.items[parameter.index].dtype;
    const Array *array = to_array(L, at);
    if (!array || array->view.dtype != dtype)
      fail(L, "argument %d must be an array for the signature's %s*, not %s%s", i + 1, dtype_name(dtype),
           array ? "one of " : "", array ? dtype_name(array->view.dtype) : show_value(L, at));
    if (!strided_is_row_major(&array->view))
      fail(L, "argument %d has the strides %s, which a pointer cannot tell: pass a:clone()", i + 1,
           show_list(L, array->view.rank, array->view.strides));
    arguments->arrays[parameter.index] = &array->view;
  }
}

static CudaKernel *check_cuda(lua_State *L, const char *method) {
  CudaKernel *cuda = to_tagged(L, 1, sizeof *cuda, CUDA);
  if (!cuda) fail(L, "'%s' is a method of a kernel: write k:%s(...), with a colon", method, method);
  if (!cuda->program.runtime) fail(L, "this kernel has already been collected");
  return cuda;
}

static int lua_cuda_launch(lua_State *L) {
  CudaKernel *cuda = check_cuda(L, "launch");
  Grid grid;
  Arguments arguments;
  Launch launch = {.program = &cuda->program, .grid = &grid, .arguments = &arguments};
  bool empty = !read_grid(L, &grid, read_setting, &launch);
  if (!launch.threads[0]) fail(L, "the grid must give the threads of a block too, as in {blocks, block = 256}");
  if (grid.blocks[1] > MOST_BLOCKS_ACROSS || grid.blocks[2] > MOST_BLOCKS_ACROSS)
    fail(L, "the grid %s has more than %d blocks along its second or third axis", show_list(L, GRID_RANK, grid.blocks),
         MOST_BLOCKS_ACROSS);
  read_arguments(L, cuda, &arguments);
  Device *device = check_arrays(L, &cuda->kernel, &arguments);
  if (!device_is_cuda(device))
    fail(L, "CUDA C runs only on a CUDA device, and this launch is on %s: use gpu.kernel there",
         device_in_words(device));
  Error error;
  if (!device->ops->prepare(device, &launch, &error)) fail_to_compile(L, cuda, &error);
  if (!empty) queue_launch(L, device, &launch);
  return 0;
}

static int lua_cuda_compile(lua_State *L) {
  CudaKernel *cuda = check_cuda(L, "compile");
  if (lua_type(L, 2) != LUA_TSTRING)
    fail(L, "k:compile takes an architecture first, such as \"sm_90a\", not %s", show_value(L, 2));
  Error error;
  if (!push_compiled(L, &(Compilation){.program = &cuda->program, .arch = lua_tostring(L, 2)}, 0, &error))
    fail_to_compile(L, cuda, &error);
  return 1;
}

static int collect_cuda(lua_State *L) {
  CudaKernel *cuda = to_tagged(L, 1, sizeof *cuda, CUDA);
  if (!cuda) return 0;
  program_release(&cuda->program);
  arena_free(&cuda->arena);
  *cuda = (CudaKernel){.tag = CUDA};
  return 0;
}

void cuda_open(lua_State *L) {
  static const luaL_Reg methods[] = {{"launch", lua_cuda_launch}, {"compile", lua_cuda_compile}, {NULL, NULL}};
  static const luaL_Reg events[] = {{"__gc", collect_cuda}, {"__call", kernel_call}, {NULL, NULL}};
  define_type(L, CUDA, methods, events);
  lua_pushcfunction(L, gpu_cuda);
  lua_setfield(L, -2, "cuda");
}
