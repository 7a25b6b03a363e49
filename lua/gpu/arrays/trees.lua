-- The arrays in nested tables, such as a model's parameters, in an order that is the same in every process.
local core = require "gpu.core"

local trees = {}

---@class gpu.Leaf
---@field array gpu.Array
---@field path (string|number)[] the keys that lead to it
---@field name string those, with dots between
---@field first integer the address of its lowest element
---@field last integer? that of its highest, if it has all those between

-- For functions that a script calls with nothing of C's in between, which would move the error to its line.
---@param name string
---@param format string
---@param ... any
---@return any # nothing, since it raises
function trees.fail(name, format, ...) error(("%s%s: %s"):format(core.user_line(), name, format:format(...)), 0) end

local function precedes(a, b)
  if type(a) ~= type(b) then return type(a) < type(b) end
  if type(a) == "number" then return a < b end
  return tostring(a) < tostring(b)
end

local function sorted_keys(value)
  local keys, are_strings = {}, true
  for key in pairs(value) do
    keys[#keys + 1], are_strings = key, are_strings and type(key) == "string"
  end
  table.sort(keys, not are_strings and precedes or nil)
  return keys
end

-- Gives tables of the same form, with what f gives for each value that is no table. A table that comes twice is gone
-- through once. `path` has the keys that lead to the value, until f returns.
---@param tree any
---@param f fun(value: any, path: any[]): any
---@return any mapped, table<table, table> copies each table's
function trees.map(tree, f)
  local path, copies = {}, {}
  local function visit(value, depth)
    if type(value) ~= "table" then return f(value, path) end
    if copies[value] then return copies[value] end
    local copy = {}
    copies[value] = copy
    for _, key in ipairs(sorted_keys(value)) do
      path[depth] = key
      copy[key] = visit(value[key], depth + 1)
    end
    path[depth] = nil
    return copy
  end
  return visit(tree, 1), copies
end

---@param name string
---@param leaves gpu.Leaf[]
local function refuse_overlaps(name, leaves)
  local sorted, furthest = table.move(leaves, 1, #leaves, 1, {}), {}
  table.sort(
    sorted,
    function(a, b) return a.first < b.first or a.first == b.first and (a.last or 0) > (b.last or 0) end
  )
  for _, leaf in ipairs(sorted) do
    local other = furthest[leaf.array.device]
    if other and leaf.array.size > 0 and leaf.first <= other.last then
      trees.fail(name, "'%s' and '%s' share some of their elements: list just the whole", other.name, leaf.name)
    end
    if leaf.last then furthest[leaf.array.device] = leaf end
  end
end

-- Elements that are listed twice, even by different views, come once. Values that are no arrays are passed over.
---@param name string of the function, for errors
---@param tree gpu.Array|table
---@return gpu.Leaf[]
function trees.leaves(name, tree)
  local leaves, seen = {}, {}
  trees.map(tree, function(value, path)
    for _, key in ipairs(path) do
      if type(key) ~= "string" and type(key) ~= "number" then
        trees.fail(name, "a table of arrays has strings and numbers as its keys, not %s", core.show(key))
      end
    end
    if not core.is_array(value) then return end
    local key, first, last = core.elements(value)
    if key and seen[key] then return end
    seen[key or value], path = true, { table.unpack(path) }
    leaves[#leaves + 1] = { array = value, path = path, name = table.concat(path, "."), first = first, last = last }
  end)
  if #leaves == 0 then trees.fail(name, "it takes an array or tables of arrays, and %s has none", core.show(tree)) end
  if #leaves > 1 then refuse_overlaps(name, leaves) end
  return leaves
end

-- What another tree has in the leaf's place.
---@param tree any
---@param leaf gpu.Leaf
---@return any
function trees.at(tree, leaf)
  for _, key in ipairs(leaf.path) do
    tree = type(tree) == "table" and tree[key] or nil
  end
  return tree
end

return trees
