-- Writes the tides.csv of this folder to standard output. The readings are made up: a rising level, a tide of 1.2 m
-- every 12.42 hours, one of 0.4 m every 23.93 hours, and noise. A few are missing, and a few are wild.
math.randomseed(1)
print "# Synthetic readings from make_data.lua; no gauge measured them"
print "hour,level"
for hour = 0, 719 do
  local tide = 1.2 * math.cos(2 * math.pi * hour / 12.42 + 1) + 0.4 * math.cos(2 * math.pi * hour / 23.93 + 2)
  local level, luck = 3 + 0.01 * hour / 24 + tide + 0.2 * (math.random() - 0.5), math.random()
  print(("%d,%s"):format(hour, luck < 0.01 and "" or luck < 0.02 and "99.99" or ("%.2f"):format(level)))
end
