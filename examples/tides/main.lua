-- Finds the tides in hourly readings of the sea level: reads a table, drops bad rows, fits a trend, takes the spectrum
-- of what is left, and plots it.
local gpu = require "gpu"

local path, picture = ...
if not path then
  io.stderr:write "usage: main.lua READINGS.csv [SPECTRUM.svg]\n"
  os.exit(2)
end
local readings = gpu.read(path, { dtype = "f64" })
local hour = assert(readings.hour, "the table has no column called hour")
local level = assert(readings.level, "the table has no column called level")
assert(#hour >= 16 and hour:diff():eq(1):all(), "the table needs a row for each hour, and at least 16")

-- An empty cell reads as NaN, which fails any comparison.
local known = level[level:isfinite()]
local middle = known:median()
local good = (level - middle):abs():le(6 * (known - middle):abs():median())
print(("%d of %d readings are good"):format(good:sum(), #level))

local terms = gpu.stack({ hour:ones_like(), (hour - hour[1]) / 24 }, 2)
local fit = gpu.linalg.lstsq(terms[good], level[good])
print(("the mean level starts at %.2f m, and changes by %+.1f cm a day"):format(fit[1], 100 * fit[2]))

-- Hann's window keeps a strong tide from leaking into the frequencies round it.
local window = gpu.where(good, (math.pi * (hour - hour[1]) / #hour):sin() ^ 2, 0)
local swing = gpu.where(good, level - gpu.matmul(terms, fit), 0)
local amplitude = gpu.fft.rfft(swing * window):abs() * (2 / window:sum())
local per_day = gpu.fft.rfftfreq(#hour, { d = 1 / 24 })

local inner = amplitude:slice(1, 2, -2)
local is_peak = inner:gt(amplitude:slice(1, 1, -3)) & inner:ge(amplitude:slice(1, 3))
local heights, places = gpu.where(is_peak, inner, 0):topk(2)
for k = 1, 2 do
  print(("a tide of %.2f m comes every %.1f hours"):format(heights[k], 24 / per_day[places[k] + 1]))
end

local slow = per_day:le(4)
gpu.plot(amplitude[slow], { x = per_day[slow], xlabel = "cycles a day", ylabel = "metres", file = picture })
