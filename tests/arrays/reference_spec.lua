-- The reference and the definitions for editors name all that the module has, and nothing else.
local gpu = require "gpu"
local shell = require "cli.shell"

local function sorted_keys(t)
  local keys = {}
  for key in pairs(t) do
    keys[#keys + 1] = key
  end
  table.sort(keys)
  return keys
end

-- For each class, the help of each of its fields.
local function definitions()
  local classes, current, above = {}, nil, nil
  for line in io.lines "lua/gpu.d.lua" do
    local class, name = line:match "^%-%-%-@class ([%w.]+)", line:match "^%-%-%-@field ([%w_]+)"
    if class then
      current, classes[class] = class, {}
    elseif name then
      classes[current][name] = line:match " # (.+)" or above or ""
    end
    above = line:match "^%-%-%- (.+)"
  end
  return classes
end

describe("gpu.d.lua", function()
  local classes = definitions()
  before_each(function() gpu.use "cpu" end)

  it("defines the module's functions, and as methods those that arrays have", function()
    local array, methods, others = gpu.zeros(1), {}, {}
    for name in pairs(gpu) do
      (array[name] == gpu[name] and methods or others)[name] = true
    end
    assert.same(sorted_keys(methods), sorted_keys(classes["gpu.Operations"]))
    assert.same(sorted_keys(others), sorted_keys(classes.gpu))
    for name in pairs(classes["gpu.Array"]) do
      assert.is_not_nil(array[name], name)
    end
  end)

  it("defines the methods of kernels, streams and graphs", function()
    local function nothing() end
    for class, object in pairs { Kernel = gpu.kernel(nothing), Stream = gpu.stream(), Graph = gpu.capture(nothing) } do
      assert.same(sorted_keys(getmetatable(object).__index), sorted_keys(classes["gpu." .. class]))
    end
  end)

  it("has a line of help for each name", function()
    for class, fields in pairs(classes) do
      for name, help in pairs(fields) do
        assert.not_equal("", help, class .. "." .. name)
      end
    end
  end)
end)

describe("the reference", function()
  it("names each function of the module", function()
    local named = {}
    for code in shell.output("cat docs/*.md"):gsub("```.-```", ""):gmatch "`([^`]+)`" do
      for word in code:gmatch "[%w_]+" do
        named[word] = true
      end
    end
    for name in pairs(gpu) do
      assert.is_true(named[name], name)
    end
  end)
end)
