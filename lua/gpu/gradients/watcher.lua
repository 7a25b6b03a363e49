-- Is offered every operation, and every other use of memory, while gpu.grad runs: see src/module/fusion/watch.c. An
-- operation on tracked arrays runs by its rule. Any other use of one is an error, so no derivative is lost in silence.
local OPERATIONS = require "gpu.operations.table"
local byproducts = require "gpu.gradients.byproducts"
local common = require "gpu.gradients.common"
local core = require "gpu.core"
local gpu = require "gpu"
local lists = require "gpu.fusion.lists"
local tapes = require "gpu.gradients.tapes"

local watcher = {}
local stack, is_array, list_arrays = tapes.stack, core.is_array, core.list_arrays

local DETACH = "to leave the derivative behind on purpose, pass a:detach()"

-- The recorded operations that write their first argument. Others are seen when they launch.
local WRITE_IN_PLACE = lists.set_of_words "collective copy fill scatter"

-- The composed operation that the script called, while its parts run.
local outermost

-- While a function from gpu.differentiable runs: the count of seals, whether the next offer is that of the
-- watcher's own call of an operation, and what that operation uses.
local seals, is_repeated = 0, false
---@type { reads: table<gradients.Tape, boolean>, written: table<lightuserdata, gradients.Region> }?
local observed

-- ---- What is no row of the table

local function element(a, i)
  local whole = type(i) == "number" and math.tointeger(i)
  return whole and whole >= 1 and whole <= #a and a:slice(1, whole, whole):squeeze(1):clone() or nil
end

local function is_scalar(x) return type(x) == "number" or is_array(x) and x.ndim == 0 end

local function value_of(x) return type(x) == "number" and x or x:item() end

local COMPARISONS = { __lt = function(a, b) return a < b end, __le = function(a, b) return a <= b end }

local FLAT = { is_flat = true }

---@type table<string, gradients.Rule|false>
local rules = { __index = { composed = element }, __tostring = FLAT, show = FLAT, plot = FLAT }

local IN_LINALG = lists.set_of_words "solve inv cholesky det slogdet eigh eigvalsh svdvals"

---@param name string
---@return gradients.Rule|false
function watcher.rule(name)
  if rules[name] == nil then
    local row = OPERATIONS[name]
    local rule = row and row.derivative or IN_LINALG[name] and "gpu.gradients.matrices"
    if type(rule) == "string" then rule = require(rule)[name] end
    if rule and row and row.elementwise and not rule.is_flat then rule.is_elementwise = true end
    rules[name] = rule or false
  end
  return rules[name]
end

-- ---- Calls

-- For each tape that tracks any of the arrays, which those are; and the count of such tapes.
---@param arrays gpu.Array[]
---@return table<gradients.Tape, table<gpu.Array, gradients.Region>>?, integer
local function find_wanted(arrays)
  local wanted, count = nil, 0
  for k = 1, #stack do
    local wants = tapes.tracked(stack[k], arrays)
    if wants then
      wanted, count = wanted or {}, count + 1
      wanted[stack[k]] = wants
    end
  end
  return wanted, count
end

---@param ... any
---@return boolean
function watcher.is_tracked(...) return find_wanted(list_arrays({}, ...)) ~= nil end

---@param arrays gpu.Array[]
local function check_reads(arrays)
  for k = 1, tapes.has_spoiled() and #arrays or 0 do
    tapes.check_read(core.region(arrays[k]))
  end
end

---@param f function
---@return any ...
local function unwatched(f, ...)
  local _ <close> = tapes.watching(false)
  return f(...)
end

---@param name string
---@param rule gradients.Rule
---@param f function
---@param wanted table
---@param arguments table
---@param arrays gpu.Array[]
---@return any ...
local function run_by_rule(name, rule, f, wanted, arguments, arrays)
  local given = table.pack(unwatched(rule.forward or f, table.unpack(arguments, 1, arguments.n)))
  local results, saved = given, nil
  if rule.forward then
    results, saved = given[1], table.move(given, 2, given.n, 1, {})
  end
  tapes.add_entry(name, rule, wanted, arguments, arrays, results, saved)
  return table.unpack(results, 1, results.n)
end

-- Calls f as an operation with that rule, as derivatives do for steps that are no public operations.
---@param name string
---@param rule gradients.Rule
---@param f function
---@return any ...
function watcher.apply(name, rule, f, ...)
  local arguments = table.pack(...)
  local arrays = list_arrays({}, ...)
  local wanted = find_wanted(arrays)
  if not wanted then return f(...) end
  check_reads(arrays)
  return run_by_rule(name, rule, f, wanted, arguments, arrays)
end

-- Likewise for a function of the script's, which may use no tracked array but its arguments.
---@param name string
---@param rule gradients.Rule
---@param f function
---@return any ...
function watcher.apply_sealed(name, rule, f, ...)
  local arrays = list_arrays({}, ...)
  local seal = { name = name, allowed = {}, wanted = find_wanted(arrays) or {} }
  for _, array in ipairs(arrays) do
    seal.allowed[core.memory(array)] = true
  end
  return watcher.apply(name, rule, function(...)
    local sealed = {}
    for _, tape in ipairs(stack) do
      sealed[#sealed + 1], tape.seal = not tape.seal and tape or nil, tape.seal or seal
    end
    seals = seals + 1
    local _ <close> = tapes.on_close(function()
      seals = seals - 1
      for _, tape in ipairs(sealed) do
        tape.seal = nil
      end
    end)
    local _ <close> = tapes.watching(true)
    local results = table.pack(f(...))
    for tape in pairs(seal.wanted) do
      for _, result in ipairs(list_arrays({}, results)) do
        byproducts.remove(tape, core.region(result))
      end
    end
    return table.unpack(results, 1, results.n)
  end, ...)
end

-- ---- Byproducts

local CONSTRUCTORS = {}
for name in pairs(lists.set_of_words "zeros ones full array arange frombytes rand randn") do
  CONSTRUCTORS[gpu[name]] = true
end

local function collects(tape) return tape.seal and tape.seal.wanted and tape.seal.wanted[tape] end

local function depends(tape, region)
  local memory = tape.memories[region.buffer]
  for _, own in ipairs(memory and memory.regions or {}) do
    if common.overlap(own, region) then return true end
  end
  return byproducts.find(tape, region) ~= nil
end

local function observe_read(region)
  if not observed then return end
  for _, tape in ipairs(stack) do
    if collects(tape) and depends(tape, region) then observed.reads[tape] = true end
  end
end

-- A sealed function may read the byproduct of an earlier one only after writing over it. An argument of a call that
-- is on the tape is refused there.
local function refuse_captured(region)
  for _, tape in ipairs(stack) do
    local is_argument = collects(tape) and tape.seal.allowed[region.buffer]
    local found = tape.seal and not is_argument and byproducts.find(tape, region)
    if found and not byproducts.find(tape, region, tape.seal) then byproducts.refuse(found) end
  end
end

-- What a call overwrites without reading it: an array, a list of them, or nothing.
local function target_of(name, first, options)
  if name == "copy" or name == "fill" then return first end
  return type(options) == "table" and rawget(options, "out") or nil
end

-- Runs an operation inside a seal. If it reads what depends on the parameters, then its results and the arguments that
-- it writes are byproducts. What it keeps for itself, such as a table of constants, is none.
local function observe(name, f, ...)
  local own, arrays = { reads = {}, written = {} }, list_arrays({}, ...)
  local _ <close> = tapes.on_close(function()
    observed, is_repeated = nil, false
  end)
  observed = own
  local rule, options = watcher.rule(name), select("#", ...) > 0 and select(-1, ...)
  local is_constant = rule and rule.is_flat or name:find "_like$"
  local targets = list_arrays({}, target_of(name, (...), options))
  local unread = lists.set_of(targets)
  for _, array in ipairs(arrays) do
    if not (is_constant or unread[array]) then refuse_captured(core.region(array)) end
    unread[array] = nil -- a target that is given twice is an input too
    observe_read(core.region(array))
  end
  is_repeated = true
  local results = table.pack(f(...))
  local made = list_arrays({}, results, WRITE_IN_PLACE[name] and (...))
  for _, tape in ipairs(stack) do
    for _, target in ipairs(targets) do
      byproducts.remove(tape, core.region(target))
    end
  end
  for tape in pairs(is_constant and {} or own.reads) do
    for _, array in ipairs(made) do
      local region = core.region(array)
      if not tape.memories[region.buffer] then byproducts.add(tape, region, core.owner(array)) end
    end
    for _, array in ipairs(arrays) do
      local region = own.written[core.memory(array)]
      if region then byproducts.add(tape, region, core.owner(array)) end
    end
  end
  return table.unpack(results, 1, results.n)
end

-- The first byproduct among the arrays, of a tape that is not sealed. `target` is overwritten, and not read.
---@param arrays gpu.Array[]
---@param target any
---@return gradients.Byproduct?
local function find_byproduct(arrays, target)
  for place = 1, #stack do
    local tape, skipped = stack[place], target
    for k = 1, not tape.seal and next(tape.byproducts) and #arrays or 0 do
      if arrays[k] == skipped then
        skipped = nil
      elseif tape.byproducts[core.memory(arrays[k])] then
        local found = byproducts.find(tape, core.region(arrays[k]))
        if found then return found end
      end
    end
    if target ~= skipped then byproducts.remove(tape, core.region(target)) end
  end
  return nil
end

-- ---- Offers

---@param name string
local function refuse(name)
  if name == "backward" then common.fail "this needs the derivative of a backward kernel, which has none" end
  common.fail("%s has no derivative: %s, or give it one with gpu.differentiable", outermost or name, DETACH)
end

local function run_composed(name, f, ...)
  if outermost then return f(...) end
  local _ <close> = tapes.on_close(function() outermost = nil end)
  outermost = name
  return f(...)
end

-- The results are computed apart and then copied, which gpu.fuse joins.
local function run_with_out(name, f, arguments)
  local options, out = {}, arguments[arguments.n].out
  for key, value in pairs(arguments[arguments.n]) do
    if key ~= "out" then options[key] = value end
  end
  arguments[arguments.n] = options
  local results, outs = table.pack(f(table.unpack(arguments, 1, arguments.n))), is_array(out) and { out } or out
  for k = 1, results.n do
    local result, target = results[k], outs[k]
    if is_array(target) and is_array(result) and OPERATIONS[name] and OPERATIONS[name].elementwise then
      core.check_target(name, target, result)
      results[k] = target:copy(result)
    elseif target ~= nil then
      results[k] = is_array(result) and require("gpu.library.common").deliver(name, result, target)
        or target:fill(result)
    end
  end
  return table.unpack(results, 1, results.n)
end

-- Whether `out`, which is among the arrays, is the only one in its memory.
local function is_apart(out, arrays)
  local count = 0
  for _, array in ipairs(arrays) do
    count = count + (core.memory(array) == core.memory(out) and 1 or 0)
  end
  return count == 1
end

local function note_writes(...)
  for _, array in ipairs(list_arrays({}, ...)) do
    tapes.note_write(core.region(array))
  end
end

-- Gives true and the results, or nothing if the operation is to go on as ever.
---@param name string
---@param f function the operation
---@param composed_in string? the module that has it, if it is written in other operations
---@return any ...
function watcher.call(name, f, composed_in, ...)
  local is_first = not is_repeated
  is_repeated = false
  if name == "free" then
    if tapes.defers_free(...) then return true end
    return
  elseif COMPARISONS[name] then
    local a, b = ...
    if is_scalar(a) and is_scalar(b) then return true, COMPARISONS[name](value_of(a), value_of(b)) end
    return
  elseif seals > 0 and is_first and not observed then
    return true, observe(name, f, ...)
  end
  local arguments = table.pack(...)
  local arrays, options = list_arrays({}, ...), arguments[arguments.n]
  if not composed_in then check_reads(arrays) end
  local wanted, count = find_wanted(arrays)
  local out = type(options) == "table" and rawget(options, "out") or nil
  local byproduct = find_byproduct(arrays, target_of(name, (...), options))
  if byproduct then
    local rule = watcher.rule(name)
    if rule and rule.is_flat and not out then return true, unwatched(f, ...) end
    -- One that runs as its parts, such as zeros_like, may not read it.
    if rule and not rule.is_flat or not (rule or composed_in) then byproducts.refuse(byproduct) end
  end
  if not wanted then
    if out or WRITE_IN_PLACE[name] then note_writes(out or (...)) end
    return
  end

  local rule = watcher.rule(name)
  -- A tape outside may come to track the gradient, even if it tracks no argument.
  local composed = rule and (count > 1 or not wanted[stack[1]] or not (rule.backward or rule[1])) and rule.composed
  local takes_out = is_array(out) and rule and rule.takes_out and not composed and is_apart(out, arrays)
  if (is_array(out) or type(out) == "table") and not takes_out then
    return true, run_with_out(name, f, arguments)
  elseif composed_in and (not rule or composed == true) then
    return true, run_composed(name, require(composed_in)[name], ...)
  elseif composed then
    return true, composed(...)
  elseif not rule then
    return refuse(name)
  elseif rule.is_flat then
    return true, unwatched(f, ...)
  end
  if composed_in then check_reads(arrays) end -- its parts will not be seen
  if out or rule.writes then note_writes(out or (...)) end
  return true, run_by_rule(name, rule, f, wanted, arguments, arrays)
end

-- A launch, or a read by the host, is about to use this memory.
---@param region gradients.Region
---@param is_written boolean
---@param owner gpu.Array? if it has no memory yet
---@param user function? the C function that is running
function watcher.use(region, is_written, owner, user)
  tapes.check_read(region)
  if is_written then tapes.note_write(region) end
  if observed and is_written then observed.written[region.buffer] = region end
  if not (observed or is_written) then refuse_captured(region) end
  observe_read(region)
  for _, tape in ipairs(stack) do
    -- The script's own kernel is taken to have read what depends on the parameters.
    if is_written and not observed and collects(tape) and not CONSTRUCTORS[user] then
      byproducts.add(tape, region, owner)
    end
    local byproduct = not (is_written or tape.seal) and byproducts.find(tape, region)
    if byproduct then byproducts.refuse(byproduct) end
    if tapes.tracks(tape, region, is_written) then
      if outermost then refuse(outermost) end
      common.fail(
        "an array that is being differentiated is %s, which has no derivative: %s, or %s",
        is_written and "written by a kernel or the host" or "read by a kernel or the host, or captured by gpu.map",
        "wrap the call with gpu.differentiable(forward, backward)",
        DETACH
      )
    end
  end
end

return watcher
