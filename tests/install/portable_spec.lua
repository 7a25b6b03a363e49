local shell = require "cli.shell"

describe("the lint for Lua 5.5", function()
  local path = shell.scratch()
  local function verdict(source)
    local _, said, status = shell.run("${LUA:-lua5.4} tools/portable.lua " .. shell.write(path "a.lua", source))
    assert.equal(said == "", status == 0)
    return said
  end

  it("finds an assignment to the first variable of a for, and the word global", function()
    local CONSTANT = "a.lua:2: attempt to assign to const variable 'k'"
    assert.matches(CONSTANT, verdict "for k = 1, 2 do\n k = 3 end")
    assert.matches(CONSTANT, verdict "for k, v in (function() do end while x do end end)() do\n v, k = 1, 2 end")
    assert.matches("a.lua:2: 'global' is a reserved word", verdict "local t = {}\n t.global = 1")
  end)

  it(
    "leaves the rest alone",
    function()
      assert.equal("", verdict "for k, v in next, {} do v = k; local k = 1; k = 2 end -- global\nk = 'for k do global'")
    end
  )
end)
