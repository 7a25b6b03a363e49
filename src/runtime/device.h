// What the CPU and a GPU both do. A device runs the work of one stream in the order in which it was queued.
#pragma once

#include "lower/plan.h"
#include "lower/target.h"

typedef struct Backend Backend;
typedef struct Buffer Buffer;
typedef struct Code Code;
typedef struct Collective Collective;
typedef struct Compilation Compilation;
typedef struct Device Device;
typedef struct Program Program;
typedef struct Runtime Runtime;
typedef struct Stream Stream;
typedef struct Work Work;

// Of the two buffers that kernels append messages to.
typedef enum RecordKind { RECORDS_PRINTS, RECORDS_TRAPS, RECORD_KINDS } RecordKind;

// The bytes of a buffer that some work reads, or may write too.
typedef struct Use {
  Buffer *buffer;
  char *first;
  size_t bytes;
  bool writes;
} Use;

// A point in a device's queue. Zeroed, it is not yet set.
typedef union Timestamp {
  double seconds;
  void *event;
} Timestamp;

typedef struct Launch {
  Program *program;
  const Grid *grid;
  const Arguments *arguments;
  unsigned threads[GRID_RANK], shared_bytes; // of a block, for a program that has a `source`
} Launch;

// No size is 0. Copies, fills and launches come through work.h, which puts them in order, and go to the current stream.
typedef struct DeviceOps {
  // Sets buffer->data.
  bool (*allocate)(Buffer *buffer, Error *error);
  // Queued work may still be using the memory.
  void (*release)(Buffer *buffer);
  // The bytes taken from the system, in use or not.
  size_t (*reserved)(Device *device);
  // The two do not overlap. One is on this device, and the other here too or on the host; or `from` is on a peer. The
  // host may reuse pageable memory that it copied from, but must wait for what it copied to.
  bool (*copy)(Device *device, const Use *to, const Use *from, Error *error);
  // Repeats the low `width` bytes of `pattern`: 1, 2 or 4.
  bool (*fill)(Device *device, char *to, uint32_t pattern, int width, size_t count, Error *error);
  // Compiles what the launch needs, as launching would, and adds it to the program's code.
  bool (*prepare)(Device *device, const Launch *launch, Error *error);
  bool (*launch)(Device *device, const Launch *launch, Error *error);
  // A GPU's code from a binary, for code_for_launch; NULL if that fails. The CPU has neither this nor `unload`.
  Code *(*load)(Device *device, const Compilation *compilation, Error *error);
  // After a wait.
  void (*unload)(Code *code);
  // Waits for the current stream or for `all`, and hands the kernels' records to messages.h.
  bool (*drain)(Device *device, bool all, Error *error);
  bool (*set_timestamp)(Device *device, Timestamp *mark, Error *error);
  // After a wait.
  bool (*elapsed)(Device *device, Timestamp from, Timestamp to, double *seconds, Error *error);
  void (*drop_timestamp)(Device *device, Timestamp mark);
  // Frees its streams, their events and the device itself too.
  void (*close)(Device *device);

  // A device may lack any of the groups below.

  // ---- Streams and events, for streams.h. Without them, all its work is in one order, which `drain` waits for.
  // Sets stream->handle.
  bool (*create_stream)(Stream *stream, Error *error);
  // Sets the event to the end of what the stream has queued, and first makes it if it is NULL.
  bool (*record_event)(Stream *stream, void **event, Error *error);
  // What the stream queues from now on comes after the event, which may be that of any device of this back end.
  bool (*await_event)(Stream *stream, void *event, Error *error);
  // The host waits.
  bool (*finish_event)(Device *device, void *event, Error *error);

  // ---- Graphs. Without them, a graph's work is queued piece by piece.
  // Of work that has been prepared, and needs neither the host nor a peer. NULL if it fails.
  void *(*create_graph)(Device *device, const Work *run, int count, Error *error);
  bool (*launch_graph)(void *graph, Error *error);
  // Its launches may still be queued.
  void (*destroy_graph)(void *graph);

  // ---- Pinned memory, which any device of this back end copies with no help from the host.
  // In place of the host's `allocate` and `release`, for a buffer whose pinner this is. No work is left at `unpin`.
  bool (*pin)(Buffer *buffer, Error *error);
  void (*unpin)(Buffer *buffer);

  // ---- Peers. Without them, a copy between two GPUs goes through the host.
  // Whether `copy` can read the memory of that other device of this back end.
  bool (*has_peer)(Device *device, Device *other);

  // ---- Collectives. Without them, its arrays reach other processes only by way of the CPU.
  // Every rank of the runtime's team is queueing the same. `to` and `from` are one use, or do not overlap; sizes may be
  // 0.
  bool (*collective)(Device *device, const Collective *collective, const Use *to, const Use *from, Error *error);
} DeviceOps;

// The work of streams on some memory that may not have finished; streams.c keeps it. Zeroed, there is none.
typedef struct Accesses {
  struct StreamAccess *items;
  int count, capacity;
} Accesses;

struct Device {
  const DeviceOps *ops;
  Runtime *runtime;
  Backend *backend;        // NULL for the CPU
  int ordinal;             // the number in its id
  struct Streams *streams; // NULL if it has none
  bool is_host;            // the host can use its addresses
  bool is_software;        // it is a GPU that the CPU imitates, and is reached by its id alone
  char id[16], name[128];
  char arch[16];       // such as "sm_90a"; empty for the CPU
  Target target;       // what that name stands for
  size_t memory;       // no more than the host's limit
  size_t whole_memory; // what that is without the limit; 0 if there is none
  int multiprocessors;
  bool is_absent; // the CPU does its work, to record or try a bundle
  // Where it runs a bundle that was recorded for another GPU. Zeroed, it does not.
  struct {
    int multiprocessors; // that one's
    int shared_bytes;    // its own, if `arch` and `target` are that one's
    bool portable;       // it cannot run that one's binaries
  } bundled;
  size_t used, peak;         // by the buffers that it allocated
  size_t held;               // `used`, and what borrowed buffers will give back
  size_t settled;            // the least that `held` has been since garbage was last collected
  Accesses borrowed;         // one list for all borrowed buffers, which may overlap
  const char *lost;          // the name of the fault that ended its context, once that has been reported
  bool unread[RECORD_KINDS]; // a kernel that may have written there was launched since the last drain
  bool trapped;              // a kernel failed with `trap`, which the next wait reports
  Error trap;
};

// The count that the library plans for.
static inline int planned_multiprocessors(const Device *device) {
  return device->bundled.multiprocessors ? device->bundled.multiprocessors : device->multiprocessors;
}

// Caps the bytes that its buffers may hold together. 0 lifts the cap.
void device_limit_memory(Device *device, size_t bytes);
// Fails, once, if a kernel has.
bool device_report(Device *device, Error *error);
// Waits for the current stream or for `all`, and reports.
bool device_wait(Device *device, bool all, Error *error);

// Memory on a device. It lasts while an array, a graph or a journal holds it.
struct Buffer {
  Device *device;
  char *data;
  size_t bytes;
  int holders;
  uint64_t serial; // later buffers have greater ones
  Device *pinner;  // the GPU that pinned this memory of the host's, or NULL
  Accesses accesses;
  int slot;                    // where a record of gpu.fuse may have it
  bool borrowed;               // from the host
  bool recalled;               // by the host, so no more work may use it
  void (*give_back)(void *to); // may be NULL
  void *lender;
  uint64_t temporary_mark; // these two are for temporaries.h
  struct Mention *mentions;
};

// These return a buffer with one holder, or NULL.
Buffer *buffer_allocate(Device *device, Device *pinner, size_t bytes, Error *error);
Buffer *buffer_borrow(Device *device, Error *error);
// Has a borrowed buffer given back at its end, which makes its bytes worth collecting.
void buffer_owe(Buffer *buffer, size_t bytes, void (*give_back)(void *to), void *lender);
// Ends the loan of a borrowed buffer that owes nothing, whoever else holds it, and drops it. This does not wait.
void buffer_recall(Buffer *buffer);
static inline Buffer *buffer_hold(Buffer *buffer) { return buffer->holders++, buffer; }
// NULL is allowed.
void buffer_drop(Buffer *buffer);
