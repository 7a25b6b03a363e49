// Lets the temporaries of a graph share memory. A temporary is a buffer that is both made and let go of while the graph
// is recorded, and whose contents come from the graph's work alone.
#pragma once

#include "base/arena.h"
#include "runtime/device.h"

// Zeroed, it knows of none.
typedef struct Temporaries {
  uint64_t mark;          // on the buffers that may yet turn out to be temporaries, or 0
  struct Mention *spares; // the last mention of each temporary's memory, the latest first
} Temporaries;

// These are for the graph that is being recorded.
void temporaries_note_made(Temporaries *temporaries, Buffer *buffer);
// Inside arena_run, before the graph holds the buffer for this use. The use and the view, which may be NULL, are the
// graph's own copies, and `place` counts its work.
void temporaries_note_use(Temporaries *temporaries, Arena *arena, int place, Use *use, Strided *view);
// After a holder has let go of the buffer, but not the last. It may move the graph's holds to another buffer.
void temporaries_note_drop(Temporaries *temporaries, Buffer *buffer);

// For a buffer whose contents or address are used in ways that the graph does not see.
static inline void buffer_stays_put(Buffer *buffer) { buffer->temporary_mark = 0; }
