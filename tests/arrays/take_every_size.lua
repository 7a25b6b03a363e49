-- For the specs of a `describe`, gives arrays of every size to the kernels that are meant for large ones.
local busted = require "busted"
local groups = require "gpu.arrays.large.groups"

local pays = groups.pays

return function()
  busted.before_each(function()
    groups.pays = function(size) return size > 1 end
  end)
  busted.after_each(function() groups.pays = pays end)
end
