-- Array programs that once went wrong when fused. fusion/script.lua says how they are written.
local judge = require "fuzz.fusion.judge"
local support = require "support"

local programs = {}

programs["a cat of one piece, along an axis of one element"] = [[
local function f(a1)
  v2 = gpu.cat({ a1 }, 2)
  return v2 + 1
end
call(f, input("f32", { 2, 1, 4 }, 0))
]]

programs["a mask in a product's epilogue and in its prologue"] = [[
local function f(a1, a2, a3, a4)
  v5 = gpu.where(a4, a1, 2)
  v6 = gpu.matmul(v5, a2)
  return gpu.where(a3, v6, 1)
end
call(f, input("f32", { 1, 8 }, 0), input("f32", { 8, 5 }, 9), input("bool", { 5 }, 3), input("bool", { 8 }, 5))
]]

programs["a mask in attention's epilogue"] = [[
local function f(a1, a2, a3)
  r4 = gpu.attention(a1, a2, a2)
  return gpu.where(a3, r4, a1)
end
call(f, input("f32", { 2, 1, 3, 16 }, 1), input("f32", { 2, 1, 4, 16 }, 9), input("bool", { 16 }, 5))
]]

programs["an argmin of rows that take a loop"] = [[
local function f(a1)
  v2 = a1 * a1
  return v2:argmin(-1)
end
call(f, input("f32", { 3, 70001 }, 0))
]]

programs["floats for an out of integers, which stop the function there"] = [[
local function f(a1, a2)
  gpu.maximum(a1, a2, { out = a1 })
  note(1)
end
call(f, input("i32", { 3 }, 0), input("f32", { 3 }, 9))
]]

programs["floats scattered among integers, which stop the function there"] = [[
local function f(a1, a2)
  a1:scatter(gpu.arange(3), a2)
  note(1)
end
call(f, input("i32", { 3 }, 0), input("f32", { 3 }, 9))
]]

support.each_device("fused, as unfused,", function(device)
  for title, source in pairs(programs) do
    it(title, function() assert.is_nil(judge(source, device)) end)
  end
end)
