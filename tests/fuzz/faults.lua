-- Shows that the fuzzer can fail: plants one fault at a time in a copy of the compiler, and fuzzes until it is caught.
--   lua5.4 tests/fuzz/faults.lua [NUMBER...]
-- It takes some minutes, and is no part of `make test`.
local COPY, MOST_BATCHES = "build/faults", 60
local BATCHES = { tiles = 10, edges = 50, numbers = 1000, fusion = 100, ["gpu fusion"] = 20 }

-- What is wrong, and where: a file under src, its text, and the replacement. Then the kind of program that
-- should find it, if not tiles.
local faults = {
  {
    "no barrier between a read and a later write",
    "lower/threads/barriers.c",
    "if (!before->writes && !after->writes) return false;",
    "if (!before->writes) return false;",
  },
  {
    "no barrier between arguments that overlap",
    "lower/threads/barriers.c",
    "return l->facts.overlap;",
    "return false;",
  },
  {
    "a mask one element too long",
    "lower/distribute/memory.c",
    "ir_binary(b, OP_LT, registers, high)",
    "ir_binary(b, OP_LE, registers, high)",
  },
  {
    "an odd side's padding takes part in a reduction",
    "lower/tiles/pad.c",
    "ir_node(b, OP_LT, mask,",
    "ir_node(b, OP_LE, mask,",
  },
  {
    "every copy of an element does its atomic",
    "lower/distribute/indexed.c",
    "ir_binary(b, OP_AND, is_owner(d, layout), reach.inside);\n  Node *values",
    "reach.inside;\n  Node *values",
  },
  {
    "a scan combines in the wrong order",
    "lower/distribute/combine.c",
    "combine(c, early, halves[reverse])",
    "combine(c, halves[reverse], early)",
  },
  {
    "a loop waits for one asynchronous copy too few",
    "lower/threads/pipeline.c",
    "&(Attributes){.pending = pending}",
    "&(Attributes){.pending = pending + 1}",
  },
  {
    "a ring's slot is let go while wgmma reads it",
    "lower/threads/waits.c",
    "(&inside, OP_WGMMA_WAIT, (Type){0}, &(Attributes){.pending = ",
    "(&inside, OP_WGMMA_WAIT, (Type){0}, &(Attributes){.pending = 2 * ",
  },
  {
    "TMA pads with zero whatever was asked",
    "lower/access.c",
    "pad && pad->at.constant.i == 0",
    "pad",
  },
  {
    "C's division for negative integers",
    "emit/expression.c",
    "x->range.low < 0 || y->range.low < 1",
    "y->range.low < 1",
  },
  {
    "a job with a producer goes on writing after a failed assert",
    "lower/tiles/predicate.c",
    "unless_failed(l, node, failure.any);",
    "unless_failed(l, node, node->op == OP_STORE ? ir_bool(&b, false) : failure.any);",
  },
  {
    "a failed assert is forgotten when its loop ends",
    "lower/tiles/predicate.c",
    "if (fails) failure.any = ir_yield_carried(",
    "if (fails) ir_yield_carried(",
  },
  {
    "an error names whichever offending value came first",
    "runtime/messages.c",
    "return first && a->message->count &&",
    "return false && a->message->count &&",
  },
  {
    "the host's proof forgets the last block",
    "opt/proof.c",
    "(Range){0, leaves[i] - 1, 0}",
    "(Range){0, leaves[i] - 1 - (leaves[i] > 1), 0}",
    "edges",
  },
  {
    "a transpose leaves the marks where they were",
    "opt/marks.c",
    "before->room[axes[axis] = (uint8_t)node->at.axes[axis]];",
    "before->room[axis], axes[axis] = (uint8_t)node->at.axes[axis];",
    "edges",
  },
  {
    "padding is taken to be zero after an addition",
    "opt/marks.c",
    "bool zero = op == OP_MUL",
    "bool zero = op == OP_ADD || op == OP_MUL",
    "edges",
  },
  {
    "an index that is padding is not let off",
    "opt/bounds.c",
    "active = fold_binary(&b, OP_AND, active, fold_unary(&b, OP_NOT, excused));",
    "(void)excused;",
    "edges",
  },
  {
    "a loop's variable is narrowed as if for one trip",
    "opt/narrow_loops.c",
    "(double)loop->operands[FOR_COUNT]->range.high;",
    "1;",
    "numbers",
  },
  {
    "a loop adds up in the tiles' own floats",
    "front/trip_variables.c",
    "return met->dtype == DTYPE_F64 ? DTYPE_F64 : DTYPE_F32;",
    "return met->dtype;",
    "numbers",
  },
  {
    "a cluster's spare blocks take effect",
    "lower/tiles/predicate.c",
    "if (wanted_cluster(l, axis) == 1) continue;",
    "if (wanted_cluster(l, axis) >= 1) continue;",
  },
  {
    "a block leaves while its cluster still arrives on its barriers",
    "lower/threads/specialise.c",
    "if (l->rings.items[i]->sharers > 1)",
    "if (l->rings.items[i]->sharers > 4)",
  },
  {
    "every block of a split job stores its sums",
    "lower/distribute/distribute.c",
    "if (l->plan.split > 1) {",
    "if (l->plan.split > 8) {",
  },
}

for _, fault in ipairs(dofile "tests/fuzz/fusion/faults.lua") do
  faults[#faults + 1] = fault
end

local function run(format, ...) return os.execute(("(%s) >/dev/null 2>&1"):format(format:format(...))) end

local function write(path, text) assert(io.open(path, "w")):write(text):close() end

-- The kernels that it took, or nil.
local function hunt(kind)
  local fuzz = "cd %s && GPUTILE_VERIFY=1 %s ${LUA:-lua5.4} tests/fuzz/run.lua %s %d %d 2>&1"
  local device = (kind == "tiles" or kind == "gpu fusion") and "tests/standin/run" or "GPUTILE_DEVICE=cpu"
  local batch = BATCHES[kind]
  for first = 1, MOST_BATCHES * batch, batch do
    local pipe <close> = assert(io.popen(fuzz:format(COPY, device, kind:match "%a+$", first, batch)))
    local said = pipe:read "a"
    local in_file = kind == "tiles" or kind:find "fusion"
    local seed, how = said:match(in_file and "(%d+)%.lua: ([^\n]*)" or "seed (%d+): ([^\n]*)")
    if seed then return seed, how end
    assert(said:find " 0 failed", said)
  end
end

assert(run "make build/gpu.so && tests/standin/run true", "gputile does not build")
assert(run("mkdir -p %s/build && cp -a Makefile kernels lua src tests tools %s", COPY, COPY))
assert(run("cp -a build/obj build/standin %s/build", COPY))
local missed = 0
for number, fault in ipairs(faults) do
  if #arg == 0 or (" " .. table.concat(arg, " ") .. " "):find(" " .. number .. " ") then
    local title, path = fault[1], ("%s/src/%s"):format(COPY, fault[2])
    local sound = assert(io.open(path)):read "a"
    local from, to = sound:find(fault[3], 1, true)
    write(path, sound:sub(1, assert(from, title .. ": the text is gone") - 1) .. fault[4] .. sound:sub(to + 1))
    assert(run("make -C %s build/gpu.so", COPY), title .. ": the fault does not build")
    local seed, how = hunt(fault[5] or "tiles")
    write(path, sound)
    missed = missed + (seed and 0 or 1)
    print(("%2d %s: %s"):format(number, title, seed and ("caught by kernel %s (%.60s)"):format(seed, how) or "MISSED"))
    io.flush()
  end
end
os.exit(missed == 0)
