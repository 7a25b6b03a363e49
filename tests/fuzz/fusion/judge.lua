-- Compares a program's fused run with its plain one.
local rounding = require "fuzz.fusion.rounding"
local script = require "fuzz.fusion.script"

local function show(seen) return seen.error and "an error: " .. seen.error or seen.form or tostring(seen.value) end

local function value_difference(want, got)
  if got.may_end and got.error and got.error:find "keep" then return nil end
  if want.error or got.error then
    if want.error and got.error then return nil end
    return ("unreadable: %s is %s, and not %s"):format(want.what, show(got), show(want))
  end
  if want.form ~= got.form or math.type(want.value) ~= math.type(got.value) then
    return ("form: %s is %s, and not %s"):format(want.what, show(got), show(want))
  end
  if want.bytes then
    local distance, at, x, y = rounding.distance(want, got)
    if distance <= (want.tolerance or 0) then return nil end
    local within = (want.tolerance or 0) > 0 and (" within %.2g"):format(want.tolerance) or ""
    return ("wrong: %s has %s at element %d, and not %s%s"):format(want.what, y, at, x, within)
  end
  if want.value ~= got.value and (want.value == want.value or got.value == got.value) then
    return ("wrong: %s is %s, and not %s"):format(want.what, show(got), show(want))
  end
end

local function call_difference(want, got)
  -- A kernel's error may come after later lines have run, and have raised their own.
  if want.error and got.error and script.is_late(want.error) then return nil end
  if want.error ~= got.error then return ("error: %s, and not %s"):format(got.error or "none", want.error or "none") end
  for k, seen in ipairs(want.seen) do
    local other = got.seen[k]
    if not other or other.what ~= seen.what then return ("missing: %s"):format(seen.what) end
    local difference = value_difference(seen, other)
    if difference then return difference end
  end
end

local function difference(want, got)
  for i, call in ipairs(want) do
    local found = call_difference(call, got[i])
    if found then return ("%s (in call %d)"):format(found, i) end
  end
end

-- Gives nil if the runs agree, or a word for the kind of failure, a colon and the details. The plain run is on the
-- CPU, where it compiles nothing; only if the fused run differs from that is the device's own made too.
return function(source, device, reference)
  local probing = device == "cpu"
  reference = reference or rounding.reference(source, probing)
  if not reference then return "invalid: a v is not exact, or an r is too large" end
  local fused = script.run(source, { device = device, fused = true, probing = probing })
  local found = difference(reference, fused)
  if not found then return nil end
  local unfused = script.run(source, { device = device, probing = probing })
  return difference(reference, unfused) and "unfused too: " .. found or found
end
