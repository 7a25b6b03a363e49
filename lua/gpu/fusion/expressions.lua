-- Lua source for elementwise nodes, and the functions that it compiles to. The text holds only names of operations and
-- dtypes, and small constants, so equal programs have equal texts whatever their sizes and numbers.
local core = require "gpu.core"
local gpu = require "gpu"
local helpers = require "gpu.fusion.helpers"
local lists = require "gpu.fusion.lists"
local remembering = require "gpu.fusion.remembering"
local tiles = require "gpu.fusion.tiles"

local expressions = { compiled = 0 } -- a count of the texts

local MOST_FUNCTIONS = 512

-- stylua: ignore
local SYMBOLS = {
  __add = "+", __sub = "-", __mul = "*", __div = "/", __idiv = "//", __mod = "%", __pow = "^",
  __band = "&", __bor = "|", __bxor = "~", __shl = "<<", __shr = ">>", __unm = "-", __bnot = "~",
}
local WRAPPING = lists.set_of_words "__add __sub __mul __band __bor __bxor __shl"

-- How a reduction combines two values, and what it starts from.
---@type table<string, { combine: string, identity: string }>
expressions.REDUCTIONS = {
  sum = { combine = "(%s + %s)", identity = "0" },
  mean = { combine = "(%s + %s)", identity = "0" },
  prod = { combine = "(%s * %s)", identity = "1" },
  min = { combine = "gpu.minimum(%s, %s)", identity = "math.huge" },
  max = { combine = "gpu.maximum(%s, %s)", identity = "-math.huge" },
  any = { combine = "(%s | %s)", identity = "false" },
  all = { combine = "(%s & %s)", identity = "true" },
  argmin = { combine = "", identity = "math.huge" },
  argmax = { combine = "", identity = "-math.huge" },
}

---@param text string
---@param dtype string
---@return string
function expressions.cast(text, dtype) return ('gpu.astype(%s, "%s")'):format(text, dtype) end
local cast = expressions.cast

local function fold(node, texts)
  local dtype = tiles.working_dtype(node.op, node.inputs[1].buffer.dtype)
  local text = cast(texts[1], dtype)
  for k = 2, #texts do
    text = expressions.REDUCTIONS[node.op].combine:format(text, cast(texts[k], dtype))
  end
  return node.op == "mean" and ("%s / %d"):format(text, #texts) or text
end

local function is_narrow_with_number(a, b)
  local buffer = not (a.buffer and b.buffer) and (a.buffer or b.buffer)
  return buffer and core.element_bytes[buffer.dtype] <= 2
end

-- Of a node of the kind "map", given those of its operands. Each result takes the dtype that it would have had alone.
---@param node fusion.Node
---@param texts string[]
---@return string
function expressions.of(node, texts)
  local op, dtype, text = node.op, node.targets[1].buffer.dtype, texts[1]
  if node.folds then
    text = fold(node, texts)
  elseif SYMBOLS[op] and #texts == 1 then
    text = SYMBOLS[op] .. text
  elseif WRAPPING[op] and dtype == "i64" and is_narrow_with_number(table.unpack(node.inputs)) then -- which widened it
    text = ("%s %s %s"):format(cast(text, dtype), SYMBOLS[op], cast(texts[2], dtype))
  elseif SYMBOLS[op] then
    text = ("(%s) %s (%s)"):format(text, SYMBOLS[op], texts[2])
  elseif op ~= "copy" then
    text = ("gpu.%s(%s)"):format(op, table.concat(texts, ", "))
  end
  return node.is_held and text or cast(text, dtype)
end

local functions = remembering(MOST_FUNCTIONS)

-- The function whose source, after the word `function`, is this.
---@param text string
---@return function
function expressions.compile(text)
  if functions:get(text) then return functions:get(text) end
  expressions.compiled = expressions.compiled + 1
  return functions:put(text, core.load("local gpu, helpers = ...\nreturn function" .. text, gpu, helpers))
end

-- An elementwise function for a group that has only nodes of the kind "map". It takes the tiles of `first`, and then
-- its other loads and numbers, which are the second result. It gives a tile for each store.
---@param group fusion.Group
---@param first fusion.Value[]
---@return function, any[]
function expressions.elementwise(group, first)
  local names, inputs, lines, results = {}, {}, { "(...)\nlocal a, v = { ... }, {}" }, {}
  for k, value in ipairs(first) do
    names[value] = cast(("a[%d]"):format(k), value.buffer.dtype)
  end
  local function name_of(x)
    if names[x] or x.text then return names[x] or x.text end
    if not x.node then
      inputs[#inputs + 1] = x
      names[x] = ("a[%d]"):format(#first + #inputs)
      return names[x]
    end
    local texts = {}
    for k, operand in ipairs(x.operands) do
      texts[k] = name_of(operand)
    end
    names[x] = ("v[%d]"):format(#lines)
    lines[#lines + 1] = names[x] .. " = " .. expressions.of(x.node, texts)
    return names[x]
  end
  for k, store in ipairs(group.stores) do
    results[k] = name_of(store.value)
  end
  return expressions.compile(("%s\nreturn %s\nend"):format(table.concat(lines, "\n"), table.concat(results, ", "))),
    inputs
end

return expressions
