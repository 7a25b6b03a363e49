-- Runs the Lua of each page as one script on the CPU, with the page's line numbers. A block's opening fence says how:
--   lua            runs
--   lua fails      must raise an error, whose message is printed
--   lua fragment   must only parse: it is part of something larger, or needs a GPU
--   output         must be among what is printed, in order; a place such as `script.lua:3:` stands for any place
local shell = require "cli.shell"

-- What the pages may read.
local FILES =
  { ["photo.jpg"] = "examples/rocket.jpg", ["model.safetensors"] = "tests/files/fixtures/model.safetensors" }

local WRAPPERS = {
  ["lua"] = { "", "" },
  ["lua fails"] = { "do local ran, why = pcall(function()", "end) assert(not ran, 'it should fail') print(why) end" },
  ["lua fragment"] = { "if false then", "end" },
}

local function parse(page)
  local script, outputs, kind, any = {}, {}, nil, false
  for line in io.lines(page) do
    local fence, code = line:match "^%s*```(.*)", ""
    if fence and not kind then
      kind = fence
      assert(WRAPPERS[kind] or not kind:find "^lua", "unknown kind of block: " .. kind)
      if WRAPPERS[kind] then
        code, any = ";" .. WRAPPERS[kind][1], true
      end
      if kind == "output" then outputs[#outputs + 1] = "" end
    elseif fence then
      code, kind = WRAPPERS[kind] and WRAPPERS[kind][2] or "", nil
    elseif kind == "output" then
      outputs[#outputs] = outputs[#outputs] .. line .. "\n"
    elseif WRAPPERS[kind] then
      code = line
    end
    script[#script + 1] = code
  end
  return any and table.concat(script, "\n"), outputs
end

local function plain(text) return (text:gsub("[%w._-]+%.%a+:%d+", "PLACE"):gsub("cuda:0", "cpu"):gsub("%s+", " ")) end

describe("the snippets of", function()
  local path = shell.scratch()
  lazy_setup(function()
    for name, source in pairs(FILES) do
      shell.write(path(name), shell.read(source))
    end
  end)

  for page in shell.output("ls README.md docs/*.md"):gmatch "[^\n]+" do
    local script, outputs = parse(page)
    if script then
      it(page, function()
        local name = page:match "[^/]*$"
        shell.write(path(name), script)
        local printed, at = plain(shell.output(("cd %s && %s --device cpu %s"):format(path(), shell.gputile, name))), 1
        for _, output in ipairs(outputs) do
          at = select(2, printed:find(plain(output), at, true))
          assert(at, ("the page shows\n%sbut its script printed\n%s"):format(output, printed))
        end
      end)
    end
  end
end)
