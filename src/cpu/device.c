// The CPU's work is done by the time it is queued, but traps wait to be reported as a GPU's do.
#include "cpu/device.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cpu/cpu.h"
#include "cpu/heap.h"
#include "runtime/environment.h"
#include "runtime/messages.h"
#include "runtime/program.h"

// Freed memory is kept up to this many bytes, and up to this share of the machine's.
enum { MOST_IDLE_BYTES = 512 << 20, IDLE_SHARE = 16 };

typedef struct CpuDevice {
  Device device;
  CpuPool *pool;
  CpuHeap heap;
  Records *records[RECORD_KINDS]; // made for the first kernel with messages
  CpuMemory memory;               // empty without GPUTILE_CHECK
} CpuDevice;

// It lives in the kernel's arena.
typedef struct CpuCode {
  Code code;
  const CpuProgram *program;
} CpuCode;

static bool allocate(Buffer *buffer, Error *error) {
  CpuDevice *cpu = (CpuDevice *)buffer->device;
  if (!(buffer->data = cpu_heap_take(&cpu->heap, buffer->bytes))) return error_no_memory(error);
  if (cpu->device.used + buffer->bytes + cpu->heap.idle_bytes > cpu->device.memory) cpu_heap_clear(&cpu->heap);
  if (!cpu->device.runtime->check || cpu_note_allocated(&cpu->memory, buffer->data, buffer->bytes)) return true;
  cpu_heap_give(&cpu->heap, buffer->data, buffer->bytes);
  return error_no_memory(error);
}

static void release(Buffer *buffer) {
  CpuDevice *cpu = (CpuDevice *)buffer->device;
  cpu_note_released(&cpu->memory, buffer->data);
  cpu_heap_give(&cpu->heap, buffer->data, buffer->bytes);
}

static size_t reserved(Device *device) { return device->used + ((CpuDevice *)device)->heap.idle_bytes; }

static bool copy(Device *device, const Use *to, const Use *from, Error *error) {
  (void)error;
  CpuDevice *cpu = (CpuDevice *)device;
  cpu_note_writing(&cpu->memory, to->first, to->bytes);
  cpu_write(cpu->pool, to->first, from->first, 0, to->bytes);
  return true;
}

static bool fill(Device *device, char *to, uint32_t pattern, int width, size_t count, Error *error) {
  (void)error;
  CpuDevice *cpu = (CpuDevice *)device;
  cpu_note_writing(&cpu->memory, to, count * (size_t)width);
  uint16_t half = (uint16_t)pattern;
  uint8_t byte = (uint8_t)pattern;
  const void *element = width == 1 ? &byte : width == 2 ? (void *)&half : &pattern;
  cpu_write(cpu->pool, to, element, width, count * (size_t)width);
  return true;
}

static bool collective(Device *device, const Collective *call, const Use *to, const Use *from, Error *error) {
  if (to->bytes) cpu_note_writing(&((CpuDevice *)device)->memory, to->first, to->bytes);
  return team_run(device->runtime->team, call, to->first, from->first, error);
}

static void compile(void *context) {
  Program *program = context;
  double start = seconds_now();
  if (program->runtime->dump_ir) {
    Text text = {.arena = program->kernel->arena};
    ir_print(&text, program->kernel, NULL);
    fputs(text_string(&text), stderr);
  }
  CpuCode *code = NEW(program->kernel->arena, CpuCode, 1);
  code->program = cpu_prepare(program->kernel->arena, program->kernel, program->runtime->check);
  program_add_code(program, program->runtime->devices[0], &code->code);
  profile_compiled(&program->runtime->profile, program->kernel->name, seconds_now() - start);
}

static const CpuCode *code_for(const Device *device, Program *program, Error *error) {
  for (const Code *code = program->code; code; code = code->next)
    if (code->device == device) return (const CpuCode *)code;
  return arena_run(program->kernel->arena, compile, program, error) ? (const CpuCode *)program->code : NULL;
}

static bool prepare(Device *device, const Launch *launch, Error *error) {
  return code_for(device, launch->program, error);
}

static bool launch(Device *device, const Launch *launch, Error *error) {
  CpuDevice *cpu = (CpuDevice *)device;
  Program *program = launch->program;
  const CpuCode *code = code_for(device, program, error);
  if (!code) return false;
  explain_launch(launch);
  for (int kind = 0; program->tag && kind < RECORD_KINDS; kind++) {
    if (!cpu->records[kind] && !(cpu->records[kind] = calloc(1, RECORDS_BYTES))) return error_no_memory(error);
    cpu->records[kind]->capacity = RECORD_WORDS;
  }
  bool ran = cpu_launch(cpu->pool,
                        &(CpuLaunch){.program = code->program,
                                     .grid = launch->grid,
                                     .arguments = launch->arguments,
                                     .prints = cpu->records[RECORDS_PRINTS],
                                     .traps = cpu->records[RECORDS_TRAPS],
                                     .tag = program->tag,
                                     .memory = &cpu->memory,
                                     .interrupted = device->runtime->interrupted,
                                     .context = device->runtime->context},
                        error);
  for (RecordKind kind = 0; program->tag && kind < RECORD_KINDS; kind++) {
    Records *records = cpu->records[kind];
    if (!records->used) continue;
    messages_deliver(device, kind, records);
    memset(records->words, 0, records_written(records) * sizeof(uint64_t));
    records->used = 0;
  }
  return ran;
}

static bool drain(Device *device, bool all, Error *error) {
  (void)device, (void)all, (void)error;
  return true;
}

static bool set_timestamp(Device *device, Timestamp *mark, Error *error) {
  (void)device, (void)error;
  mark->seconds = seconds_now();
  return true;
}

static bool elapsed(Device *device, Timestamp from, Timestamp to, double *seconds, Error *error) {
  (void)device, (void)error;
  *seconds = to.seconds - from.seconds;
  return true;
}

static void drop_timestamp(Device *device, Timestamp mark) { (void)device, (void)mark; }

static void close_device(Device *device) {
  CpuDevice *cpu = (CpuDevice *)device;
  cpu_pool_free(cpu->pool);
  cpu_heap_clear(&cpu->heap);
  for (int kind = 0; kind < RECORD_KINDS; kind++) free(cpu->records[kind]);
  free(cpu);
}

static const DeviceOps ops = {
    .allocate = allocate,
    .release = release,
    .reserved = reserved,
    .copy = copy,
    .fill = fill,
    .prepare = prepare,
    .launch = launch,
    .drain = drain,
    .set_timestamp = set_timestamp,
    .elapsed = elapsed,
    .drop_timestamp = drop_timestamp,
    .close = close_device,
    .collective = collective,
};

Device *cpu_device_new(Runtime *runtime) {
  CpuDevice *cpu = calloc(1, sizeof *cpu);
  if (!cpu || !(cpu->pool = cpu_pool_new())) {
    free(cpu);
    return NULL;
  }
  cpu->device = (Device){.ops = &ops,
                         .runtime = runtime,
                         .is_host = true,
                         .id = "cpu",
                         .name = "CPU",
                         .memory = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE),
                         .multiprocessors = cpu_pool_threads(cpu->pool)};
  size_t share = cpu->device.memory / IDLE_SHARE;
  cpu->heap.most_idle_bytes = share < MOST_IDLE_BYTES ? share : MOST_IDLE_BYTES;
  return &cpu->device;
}
