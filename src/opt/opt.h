// Passes that hold for any device. They fail through the kernel's arena.
#pragma once

#include "ir/ir.h"

// Before any dead code goes: a loop that could only be endless fails on its second trip.
void opt_stop_endless_loops(Kernel *kernel);
// The next, which no kernel can do without: adds the checks on padding and indices. `thorough` is for GPUTILE_CHECK.
void opt_check(Kernel *kernel, bool thorough);
// Runs all the others, then ir_note_accesses.
void opt_kernel(Kernel *kernel);

// Common subexpression elimination. Equal reads merge unless a write may come between them.
void opt_cse(Kernel *kernel);
// Does the arithmetic and comparisons of i64 tiles in 32 bits where their ranges allow it.
void opt_narrow(Kernel *kernel);
// Likewise for the values that loops carry. It goes before opt_narrow.
void opt_narrow_loops(Kernel *kernel);
// Turns acc + matmul(a, b) into mma(a, b, acc).
void opt_accumulate(Kernel *kernel);
// Moves scalar arithmetic and views that do not change out of loops.
void opt_hoist(Kernel *kernel);
// Dead code elimination: removes what no effect depends on, be it nodes, results of branches, and carried values.
void opt_dce(Kernel *kernel);
