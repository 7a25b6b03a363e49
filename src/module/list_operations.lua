-- Prints the C that implements operations.h: lua5.4 list_operations.lua TABLE

-- The rows' functions are not called here, so the modules that they capture need not exist.
local rows = assert(loadfile(arg[1], "t", { require = function() end }))()

local entries = {}
for name, row in pairs(rows) do
  local kind = name:find "^__" and "OPERATOR" or row.method == false and "FUNCTION" or "METHOD"
  entries[#entries + 1] = ('{"%s", OPERATION_%s, %s, %s, %s, %s, %s},'):format(
    name,
    kind,
    kind ~= "OPERATOR" and row.kernel ~= false,
    (row.elementwise or row.fusion) ~= nil and row.fusion ~= "composed",
    row.fusion == "composed",
    row.elementwise ~= nil and row.fusion == nil,
    row.fusion == "cat"
  )
end
table.sort(entries)
print '#include "module/operations.h"'
print(("const Operation public_operations[] = {\n%s\n{0}};"):format(table.concat(entries, "\n")))
