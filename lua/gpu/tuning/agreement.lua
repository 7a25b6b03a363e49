-- Whether the outcomes of two configs differ by more than rounding.
--
-- Most agree to a tolerance that follows from the kernels' dtypes and the lengths of their sums. If not, both run again
-- on inputs that are off in their last places, and they agree if that moves the results about as far.
local core = require "gpu.core"

local agreement = {}

local JITTERS = 3 -- runs of each config
local MARGIN = 8 -- by which two configs may be further apart than those runs are
local LOOSEST = 1 / 16

---@alias gpu.Pair { [1]: gpu.Piece, [2]: gpu.Piece }

-- The bytes of the span as a run left them that wrote `other`, or nothing. Both runs have been taken back.
---@param span gpu.Span
---@param other gpu.Span?
---@return gpu.Piece
local function as_left_by(span, other)
  local bytes = span.array:tobytes()
  local from = other and math.max(other.first - span.first, 0) or 0
  local to = other and math.min(other.first + #other.bytes - span.first, #bytes) or 0
  if other and from < to then
    local shift = span.first - other.first
    bytes = bytes:sub(1, from) .. other.bytes:sub(from + shift + 1, to + shift) .. bytes:sub(to + 1)
  end
  return setmetatable({ bytes = bytes }, { __index = span })
end

---@param a gpu.Outcome
---@param b gpu.Outcome
---@return boolean
local function writes_another(a, b)
  for serial in pairs(a.spans) do
    if not b.spans[serial] then return true end
  end
  return false
end

-- What is to be compared, by key. Whatever takes another shape under another config is scratch: a result, an array
-- of each config's own, or a part of an array that is written and then read.
---@param a gpu.Outcome
---@param b gpu.Outcome
---@return table<string, gpu.Pair>
local function pair_up(a, b)
  local found = {}
  for key, x in pairs(a.pieces) do
    local y = b.pieces[key]
    local alike = y and table.concat(x.shape or {}, " ") == table.concat(y.shape or {}, " ")
    if alike and not (x.echoes and x.echoes == y.echoes) then found[key] = { x, y } end
  end
  local each_has_its_own = writes_another(a, b) and writes_another(b, a)
  for side, outcome in ipairs { a, b } do
    for serial, span in pairs(outcome.spans) do
      local other = (side == 1 and b or a).spans[serial]
      if other and other.first == span.first and #other.bytes == #span.bytes then
        if side == 1 then found["#" .. serial] = { span, other } end
      elseif not (span.consumed and (not other or other.consumed)) and (other or not each_has_its_own) then
        found[("#%d %d"):format(serial, side)] = { [side] = span, [3 - side] = as_left_by(span, other) }
      end
    end
  end
  return found
end

-- A sum in order can be off by a rounding for each of its terms. Narrow floats are summed in f32, and rounded after.
---@param piece gpu.Piece
---@param a gpu.Outcome
---@param b gpu.Outcome
---@return number
local function tolerance_for(piece, a, b)
  local roundoff =
    math.max(a.trace.roundoff, b.trace.roundoff, (piece.dtype == "f64" or piece.dtype == "c128") and 2 ^ -53 or 2 ^ -24)
  local size = math.max(#piece.bytes // core.element_bytes[piece.dtype], 1)
  local terms = math.min(math.max(a.trace.largest, b.trace.largest) / size, math.max(a.trace.chain, b.trace.chain))
  return math.min(8 * roundoff + math.min(roundoff, 2 ^ -24) * (1024 + terms / 4), LOOSEST)
end

---@param piece gpu.Piece
---@param place integer
---@return string such as "argument 1[2][3]"
local function show_element(piece, place)
  if not piece.shape then return piece.label end
  local rest, indices = (piece.skipped or 0) + place - 1, ""
  for axis = #piece.shape, 1, -1 do
    rest, indices = rest // piece.shape[axis], ("[%d]"):format(rest % piece.shape[axis] + 1) .. indices
  end
  return piece.label .. (indices ~= "" and " at " .. indices or "")
end

---@param pair gpu.Pair
---@param a gpu.Outcome
---@param b gpu.Outcome
---@param strictness number
---@return integer count of the elements that are apart
---@return number worst gap
---@return string? words
local function measure(pair, a, b, strictness)
  local x, y = pair[1], pair[2]
  if x.dtype == y.dtype and x.bytes == y.bytes and x.whole == y.whole then return 0, 0 end
  if not x.dtype or not y.dtype then
    return 1,
      1,
      ("%s is %s and %s"):format(x.label, x.dtype and "a number" or x.bytes, y.dtype and "a number" or y.bytes)
  end
  local tolerance = math.max(tolerance_for(x, a, b), tolerance_for(y, a, b)) / strictness
  local count, worst, place, first, second = core.distance(x.bytes, x.dtype, y.bytes, y.dtype, tolerance)
  if count == 0 then return 0, 0 end
  local unordered = (a.trace.unordered or b.trace.unordered) and x.dtype == y.dtype
  if unordered and core.unordered_hash(x.bytes, x.dtype) == core.unordered_hash(y.bytes, y.dtype) then return 0, 0 end
  local others = count > 1 and (", and %d more elements differ"):format(count - 1) or ""
  return count, worst, ("%s is %s and %s%s"):format(show_element(x, place), first, second, others)
end

-- An array's key, whichever run wrote which part of it.
---@param key string
---@return string
local function whole_key(key) return key:match "^#%d+" or key end

-- Words for a difference that rounding does not explain, or nil.
---@param a gpu.Outcome
---@param b gpu.Outcome
---@param observe fun(place: integer, jitter: integer): gpu.Outcome?
---@return string?
function agreement.difference(a, b, observe)
  local suspects = {}
  for key, pair in pairs(pair_up(a, b)) do
    local count, worst, words = measure(pair, a, b, 1)
    if count > 0 then
      suspects[#suspects + 1] = { key = whole_key(key), count = count, worst = worst, words = words }
    end
  end
  table.sort(suspects, function(x, y) return x.words < y.words end)

  local counts, gaps = {}, {}
  for jitter = 1, 2 * JITTERS do
    if #suspects == 0 then return nil end
    local plain = jitter % 2 == 1 and a or b
    local shaken = observe(plain.place, jitter)
    for key, pair in pairs(shaken and pair_up(plain, shaken) or {}) do
      local count, worst = measure(pair, a, b, MARGIN)
      local whole = whole_key(key)
      counts[whole], gaps[whole] = (counts[whole] or 0) + count, math.max(gaps[whole] or 0, worst)
    end
    for i = #suspects, 1, -1 do
      local key = suspects[i].key
      if suspects[i].count <= MARGIN * (counts[key] or 0) and suspects[i].worst <= MARGIN * gaps[key] then
        table.remove(suspects, i)
      end
    end
  end
  return suspects[1] and suspects[1].words
end

return agreement
