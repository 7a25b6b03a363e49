// The rest of the table in ops.h: operations that only the passes for a GPU make. They describe one thread, so a tile
// is here that thread's registers, and an operand that is the same for all of them may be a scalar.
#pragma once

#define STATEMENT (LOWERED | EFFECT)

#define LOWERED_OPS(X) \
  X(THREAD, "thread", 0, LOWERED) \
  X(BLOCK, "block", 0, LOWERED) \
  X(BLOCKS, "blocks", 0, LOWERED) \
  X(PART, "part", 0, LOWERED)      /* which of a split job's blocks this is; the passes on tiles may use it too */ \
  X(PICK, "pick", 2, LOWERED)      /* (registers, indices that are constant once loops are unrolled) */ \
  X(PACK, "pack", VARIES, LOWERED) /* one, two or four elements as a u32 */ \
  X(NARROW_PAIR, "narrow_pair", 2, LOWERED) /* two f32, rounded to .dtype, as a u32 */ \
  X(SPREAD_PAIR, "spread_pair", 2, LOWERED) /* two u8 as the halves of a u32 */ \
  X(FMA_PAIR, "fma_pair", 3, LOWERED)       /* x * y + z on u32s that each hold two of .dtype */ \
  X(SHUFFLE, "shuffle", 2, LOWERED)         /* (x, lane) */ \
  X(SHUFFLE_XOR, "shuffle_xor", 2, LOWERED) /* (x, lane bits) */ \
  X(OPAQUE, "opaque", 1, LOWERED) /* an integer, of which NVRTC then knows nothing, and which stays in its branch */ \
  X(ANY_LANE, "any_lane", 1, LOWERED) \
  X(ANY_REGISTER, "any_register", 1, LOWERED) \
  X(LEAST_REGISTER, "least_register", 1, LOWERED) \
  X(WRAP, "wrap", 2, LOWERED)                   /* (index, extent) by .pad_mode */ \
  X(FILTER, "filter", 2, LOWERED | ELEMENTWISE) /* (y, x) in array .index as a texture, whose centres are halves */ \
  /* Array .index. There is an offset for each vector of neighbouring elements. */ \
  X(READ, "read", 3, LOWERED | READS)                /* (offsets, inside, pad) */ \
  X(FETCH, "fetch", 2, LOWERED | READS)              /* (offsets, bytes): four words each, with zeros past those */ \
  X(WRITE, "write", 3, STATEMENT | WRITES)           /* (offsets, inside, elements or packed words) */ \
  X(UPDATE, "update", 4, STATEMENT | READS | WRITES) /* (offsets, inside, values, expected); relaxed */ \
  /* Shared memory. A base is a BUFFER, SLOT, CLAIM, ACQUIRE or STORE_BOX; offsets count bytes from it. */ \
  X(BUFFER, "buffer", 0, LOWERED) \
  X(SLOT, "slot", 2, LOWERED)                   /* (buffer or ring's slot, offset) */ \
  X(SHARED_READ, "shared_read", 2, LOWERED)     /* (base, offsets); .matrices, .transposed */ \
  X(SHARED_WRITE, "shared_write", 4, STATEMENT) /* (base, offsets, enabled, elements or packed words); likewise */ \
  X(SHARED_ADD, "shared_add", 4, STATEMENT)     /* (base, offsets, enabled, i32 values), atomically */ \
  X(COPY, "copy", 5, STATEMENT | READS) /* cp.async: (base, offsets, enabled, offsets in array .index, bytes) */ \
  X(COPY_COMMIT, "copy_commit", 0, STATEMENT) \
  X(COPY_WAIT, "copy_wait", VARIES, STATEMENT) /* (the bases that land) until .pending groups are left */ \
  X(BARRIER, "barrier", 0, STATEMENT)          /* among the threads that hold tiles */ \
  X(ARRIVE, "arrive", 0, STATEMENT)            /* the first half of one, which does not wait */ \
  X(AWAIT, "await", 0, STATEMENT)              /* the second: until all have arrived */ \
  X(SYNC_WARP, "sync_warp", 0, STATEMENT) \
  X(FENCE_DEVICE, "fence_device", 0, STATEMENT) \
  X(FENCE_ASYNC, "fence_async", 0, STATEMENT) \
  /* The tensor cores, on operands of .dtype: one instruction for each element of the index operands. */ \
  X(MMA_SYNC, "mma_sync", 5, LOWERED)            /* (acc, a, b, first register in a, in b) */ \
  X(WGMMA, "wgmma", WGMMA_OPERANDS, STATEMENT)   /* only starts the first .instructions of them */ \
  X(WGMMA_WAIT, "wgmma_wait", VARIES, STATEMENT) /* (the results and bases set free) until .pending are left */ \
  X(SETTLE, "settle", VARIES, STATEMENT)         /* its operands are computed before what follows starts */ \
  X(TAKE_TURN, "take_turn", VARIES, STATEMENT)   /* (warpgroup, a tile to settle?) until the other has passed it */ \
  X(PASS_TURN, "pass_turn", 1, STATEMENT)        /* (warpgroup) */ \
  /* TMA, through tensor map .index. Coordinates are innermost first, with one element for each box. */ \
  X(TMA_LOAD, "tma_load", VARIES, STATEMENT | READS) /* (offsets of the boxes, coordinates) fills a ring's slot */ \
  X(CLAIM, "claim", 0, STATEMENT)                    /* a ring's next free slot, for copies by the producer */ \
  X(FILL, "fill", 0, STATEMENT)                      /* which is full once those have landed */ \
  X(ACQUIRE, "acquire", 1, STATEMENT)                /* (enabled) the ring's next slot */ \
  X(RELEASE, "release", 1, STATEMENT)                /* (enabled) its oldest */ \
  X(DRAIN, "drain", 0, STATEMENT)                    /* the producer waits until all its slots are free */ \
  X(STORE_BOX, "store_box", 0, STATEMENT)            /* this warp's next box in which to stage a store */ \
  X(TMA_STORE, "tma_store", VARIES, STATEMENT)       /* (box, coordinates) */ \
  X(TMA_STORE_WAIT, "tma_store_wait", 0, STATEMENT)  /* until all boxes have been read */ \
  /* (registers): their sum over a split job's blocks, in the warps that this one owns, through join .index. */ \
  X(JOIN, "join", 1, STATEMENT) \
  /* Warp specialisation. */ \
  X(ELECT, "elect", 0, STATEMENT)                         /* true in one lane */ \
  X(CLAIM_REGISTERS, "claim_registers", 0, STATEMENT)     /* up to .registers for each thread */ \
  X(GIVE_UP_REGISTERS, "give_up_registers", 0, STATEMENT) /* down to .registers */ \
  /* Records of message .index, among the traps if .fails. */ \
  X(RESERVE, "reserve", 5, STATEMENT) /* (owner, words, three block ids): where the values go, or -1 */ \
  X(RECORD, "record", 3, STATEMENT)   /* (positions, owner, values) */ \
  X(EXIT, "exit", 0, STATEMENT)
