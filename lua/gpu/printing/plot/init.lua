-- gpu.plot: lines, points and bars with axes, in the terminal or as an .svg file.
local codecs = require "gpu.codecs"
local common = require "gpu.files.common"
local core = require "gpu.core"
local figure = require "gpu.printing.plot.figure"
local gpu = require "gpu"
local series = require "gpu.printing.plot.series"

local OPTIONS = { x = true, style = true, title = true, xlabel = true, ylabel = true, file = true }

---@param plot gpu.plot.Figure
---@param path string
local function save(plot, path)
  if not gpu.write then common.fail "the host has removed gpu.write, so no file may be written" end
  if path:find "\0" or not path:lower():find "%.svg$" then common.fail "its name must end in .svg" end
  local output <close> = codecs.create(path)
  require "gpu.printing.plot.svg"(plot, output)
  output:commit()
end

---@param y any
---@param options any
local function draw(y, options)
  if core.is_array(options) or type(options) == "table" and options[1] ~= nil then
    common.fail "the values come first, and x is an option: write gpu.plot(y, {x = x})"
  end
  options = common.check_options(options, OPTIONS)
  for _, name in ipairs { "title", "xlabel", "ylabel", "file" } do
    local text = options[name]
    if text ~= nil and type(text) ~= "string" then
      common.fail("%s must be a string, not %s", name, common.kind(text))
    end
  end
  local plot = figure.new(series.list(y, options))
  plot.title, plot.xlabel, plot.ylabel = options.title, options.xlabel, options.ylabel
  if options.file then
    common.within("file", options.file, save, plot, options.file)
  else
    io.stdout:write(require "gpu.printing.plot.terminal"(plot)):flush()
  end
end

---@param y any
---@param options any
local function plot(y, options)
  local ok, problem = pcall(draw, y, options)
  if not ok then error("cannot plot: " .. common.cause(problem)) end
end

return { plot = plot }
