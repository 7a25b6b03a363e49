-- Prints what coroutines do, which must be the same under a host, where gputile follows them, as under plain Lua.
local function closing(f) return setmetatable({}, { __close = f }) end

local echo = coroutine.wrap(function(...) return "end", coroutine.yield(...) end)
print(echo(1, nil, 3))
print(echo())
print(pcall(function() echo() end))

print(pcall(function()
  coroutine.wrap(function()
    local _ <close> = closing(function(_, problem) error(problem .. ", and in closing") end)
    error "in the body"
  end)()
end))
print(select(2, pcall(coroutine.wrap(error), { "a table" }))[1])

local itself
itself = coroutine.wrap(function() return pcall(itself) end)
print(itself())

local thread = coroutine.create(function()
  local _ <close> = closing(function() print "closed" end)
  print(coroutine.resume(coroutine.running()))
  print(pcall(coroutine.close, coroutine.running()))
  print(pcall(coroutine.yield, "across pcall"))
  coroutine.yield()
end)
print(coroutine.resume(thread))
print(coroutine.resume(thread, "back"))
print(coroutine.close(thread))
print(coroutine.resume(thread))
for _, name in ipairs { "resume", "close", "wrap" } do
  print(pcall(coroutine[name], 1))
end

local function nest(depth) return depth == 0 and 0 or coroutine.wrap(nest)(depth - 1) + 1 end
print(nest(150), (pcall(nest, 1000)))
print(select("#", coroutine.wrap(table.unpack)({}, 1, 5000)))
