// Runs tile IR on the host: the default without a GPU, and the meaning that the GPU is tested against.
#pragma once

#include "ir/launch.h"
#include "ir/records.h"

typedef struct CpuPool CpuPool;
typedef struct CpuProgram CpuProgram;

// Starts no thread until a launch wants one. NULL if memory ran out.
CpuPool *cpu_pool_new(void);
// Joins the threads.
void cpu_pool_free(CpuPool *pool);
int cpu_pool_threads(const CpuPool *pool);
// What stays in the cache that each core has to itself.
size_t cpu_pool_cache_bytes(const CpuPool *pool);
// Repeats the element of `width` bytes at `from`, or if that is 0 copies all the bytes from there.
void cpu_write(CpuPool *pool, char *to, const char *from, int width, size_t bytes);

// Inside arena_run. The kernel has been through opt_kernel; it is not changed, and must outlive the program.
// A `checked` program runs on one thread, and its launch fails at the first race between blocks or read of
// unwritten memory.
const CpuProgram *cpu_prepare(Arena *arena, const Kernel *kernel, bool checked);

// Which memory is yet unwritten, for checked programs. Zeroed, it knows of none.
typedef struct CpuMemory {
  void *allocations;
} CpuMemory;

// Overwrites the bytes. False if memory ran out.
bool cpu_note_allocated(CpuMemory *memory, char *data, size_t bytes);
// These two ignore memory that was never noted.
void cpu_note_released(CpuMemory *memory, const char *data);
void cpu_note_writing(CpuMemory *memory, const char *first, size_t bytes);

typedef struct CpuLaunch {
  const CpuProgram *program;
  const Grid *grid;
  const Arguments *arguments;
  Records *prints, *traps; // may be NULL if the kernel has no messages
  uint64_t tag;
  const CpuMemory *memory; // may be NULL unless the program is checked
  // May be NULL. Asked now and then on the calling thread; true abandons the launch with an error.
  bool (*interrupted)(void *context);
  void *context;
} CpuLaunch;

// Returns when every block has run.
bool cpu_launch(CpuPool *pool, const CpuLaunch *launch, Error *error);
