local gpu = require "gpu"
local refuses = require "files.refuses"
local shell = require "cli.shell"
local support = require "support"

local FIXTURES = "tests/files/fixtures/"
local KINDS = { i = "i64", f = "f64", O = "text" }

-- A list of {name, dtype, values}, with "NaN" for NaN so that it compares.
local function listed(name, dtype, values)
  for i, value in ipairs(values) do
    values[i] = value ~= value and "NaN" or value
  end
  return { name, dtype, values }
end

local function contents(columns)
  local found = {}
  for name, column in pairs(columns) do
    found[#found + 1] = listed(name, column.dtype or "text", column.dtype and column:totable() or column)
  end
  return found
end

local WEATHER = {} -- as pandas reads it
for i, column in ipairs(gpu.read(FIXTURES .. "weather.json")) do
  WEATHER[i] = listed(column[1], KINDS[column[2]], column[3])
end

support.each_device("a table", function(device)
  local path = shell.scratch()

  it("reads as pandas does, in each dialect that pandas writes", function()
    for _, name in ipairs { "weather.csv", "weather.tsv", "weather_german.csv", "weather_quoted.csv" } do
      local weather = gpu.read(FIXTURES .. name)
      assert.same(WEATHER, contents(weather), name)
      assert.equal(device, weather.rain.device)
    end
  end)

  it("is written as pandas writes it", function()
    gpu.write(path "a.csv", gpu.read(FIXTURES .. "weather.csv"))
    assert.equal(shell.read(FIXTURES .. "weather.csv"), shell.read(path "a.csv"))
  end)

  it("converts every numeric column to dtype", function()
    local file = shell.write(path "a.csv", "n,x,s\n1,2.5,a\n300,4,b\n")
    local expected = { { "n", "f32", { 1, 300 } }, { "x", "f32", { 2.5, 4 } }, { "s", "text", { "a", "b" } } }
    assert.same(expected, contents(gpu.read(file, { dtype = "f32" })))
    refuses("read", "column 'x': a float does not fit in i32", file, { dtype = "i32" })
  end)

  it("gives its rows by a mask or by indices", function()
    local t = gpu.read(shell.write(path "a.csv", "s,n\na,3\nb,1\nc,2\n"))
    assert.same({ { "s", "text", { "a", "c" } }, { "n", "i64", { 3, 2 } } }, contents(t[t.n:gt(1)]))
    assert.same({ { "s", "text", {} }, { "n", "i64", {} } }, contents(t[t.n:gt(9)]))
    local sorted = gpu.fuse(function() return t[t.n:argsort()] end)()
    assert.same({ { "s", "text", { "b", "c", "a" } }, { "n", "i64", { 1, 2, 3 } } }, contents(sorted))
    assert.equal('"s": list of 3\n"n": i64 {3}', tostring(sorted))
    for cause, rows in pairs {
      ["there is no row 0"] = t.n - 1,
      ["there is no row 4"] = t.n + 1,
      ["the mask has 1 rows"] = gpu.array { true },
      ["not by f32 {1}"] = gpu.ones(1),
    } do
      local _, message = pcall(function() return t[rows] end)
      assert.matches("csv_spec.lua:%d+: t%[rows%]: .*" .. cause, message)
    end
    assert.error_matches(function() t[t.n] = 0 end, "one column at a time")
  end)

  it("is written from a view of any dtype", function()
    local matrix = gpu.array({ { 1, 2, 3 }, { 4, 5, 6 } }, "bf16"):transpose()
    gpu.write(path "a.csv", matrix)
    assert.equal("1.0,4.0\n2.0,5.0\n3.0,6.0\n", shell.read(path "a.csv"))
    local columns =
      { gpu.array { true, false }, gpu.array({ 0.1, 1e30 }, "f32"), gpu.array({ -1, 2 }, "i64"):astype "u64" }
    gpu.write(path "a.tsv", columns, { columns = { "b", "f", "u" } })
    assert.equal("b\tf\tu\n1\t0.1\t18446744073709551615\n0\t1e+30\t2\n", shell.read(path "a.tsv"))
  end)
end)

describe("a table", function()
  local path = shell.scratch()
  before_each(function() gpu.use "cpu" end)
  local function read(text, options) return gpu.read(shell.write(path "a.csv", text), options) end
  local function column(cells, options)
    local text = "x;y\n" .. cells:gsub("|", ";0\n") .. ";0\n"
    return contents(read(text, options))[1]
  end
  local function refuses_text(cause, text, options) refuses("read", cause, shell.write(path "a.csv", text), options) end

  local CLEAN = "town,n,x\nOslo,1200,-1.5\nBodø,7,1234.25\n"
  local VALUES =
    { { "town", "text", { "Oslo", "Bodø" } }, { "n", "i64", { 1200, 7 } }, { "x", "f64", { -1.5, 1234.25 } } }

  it("reads like a clean one as people save it", function()
    for name, text in pairs {
      clean = CLEAN,
      ["a byte order mark"] = "\u{feff}" .. CLEAN,
      crlf = CLEAN:gsub("\n", "\r\n"),
      cr = CLEAN:gsub("\n", "\r"),
      ["doubled line ends"] = CLEAN:gsub("\n", "\r\r\n"),
      ["no last line end"] = CLEAN:sub(1, -2),
      ["blank rows"] = "\n" .. CLEAN:gsub("\n", "\n  \n,,\n"),
      spaces = CLEAN:gsub(",", " , "),
      tabs = CLEAN:gsub(",", "\t"),
      ["single spaces"] = CLEAN:gsub(",", " "),
      aligned = "# rain by\n# town, in mm\n town     n        x\n Oslo  1200     -1.5 \n Bodø     7  1234.25\n",
      bars = CLEAN:gsub(",", "|"),
      ["a last separator"] = CLEAN:gsub("\n", ",\n"),
      ["a last separator below the header only"] = CLEAN:gsub("5\n", "5,\n"),
      ["Excel's first line"] = "sep=;\n" .. CLEAN:gsub(",", ";"),
      ["decimal commas"] = CLEAN:gsub(",", ";"):gsub("%.", ","),
      ["thousands commas"] = 'town,n,x\nOslo,"1,200",-1.5\nBodø,7,"1,234.25"\n',
      ["thousands points"] = "town;n;x\nOslo;1.200;-1,5\nBodø;7;1.234,25\n",
      ["typographers' signs"] = "town;n;x\nOslo;1\u{a0}200;\u{2212}1,5\nBodø;+7;1\u{202f}234,25\n",
      ["Swiss thousands"] = "town;n;x\nOslo;1'200;-15e-1\nBodø;7;1'234.25\n",
      ["a title"] = "Rain\n" .. CLEAN,
      ["a title as Excel saves it"] = '"Rain, by town",,\n,,\n' .. CLEAN,
      ["a title with a comma"] = "Rain, 2024\n\n" .. CLEAN,
      ["many details"] = "Report\nBy,Ann\nOn,2024-01-02\nRows,2\nUnit,mm\n\n" .. CLEAN,
      comments = "# one, two, three\n# four\n" .. CLEAN,
      wide_comment = "# one, two, three\n" .. CLEAN,
    } do
      assert.same(VALUES, contents(read(text)), name)
    end
  end)

  it("tells what stands above a single column from its cells", function()
    for _, above in ipairs { "Heights\n\n", "# From: us\n# On: Monday\n", "# Ours; in m, not ft\n" } do
      assert.same({ { "x", "f64", { 1.5, 2 } } }, contents(read(above .. "x\n1.5\n2\n")))
    end
    assert.same({ { "#rgb", "text", { "#fff", "#0a0", "#00f" } } }, contents(read "#rgb\n#fff\n#0a0\n#00f\n"))
    gpu.write(path "a.csv", { ["# of days"] = { 3 } })
    assert.same({ { "# of days", "i64", { 3 } } }, contents(gpu.read(path "a.csv")))
  end)

  it("takes spaces for separators only between numbers", function()
    local numbers = { { 1, "f64", { 1, 3 } }, { 2, "f64", { "NaN", 4 } }, { 3, "i64", { 5, 600 } } }
    assert.same(numbers, contents(read "# x y\n1.0e+00 nan 5\n3.0e+00 4.0e+00 600\n"))
    for _, text in ipairs {
      "net sales\n1 234\n12 345.5\n",
      "phone\n22 33 44\n55 66 77\n",
      "date of birth\n31 Jan 2024\n1 Feb 2024\n",
      "home score\n1 2\nnone\n",
      "the mission\nApollo 11\nApollo 12\n",
    } do
      local name, first, second = text:match "(.*)\n(.*)\n(.*)\n"
      assert.same({ { name, "text", { first, second } } }, contents(read(text)))
    end
    gpu.write(path "a.csv", { a = { "", "x y" }, b = { 0 / 0, 1 }, c = { 2, 3 } }, { separator = " " })
    local written = { { "a", "text", { "", "x y" } }, { "b", "f64", { "NaN", 1 } }, { "c", "i64", { 2, 3 } } }
    assert.same(written, contents(gpu.read(path "a.csv", { separator = " " })))
  end)

  it("has one column if its only commas are decimal ones", function()
    local COMMA = { decimal = "," }
    gpu.write(path "b.csv", { x = { 1.125, 0 / 0, -2.5 } }, COMMA)
    assert.same({ { "x", "f64", { 1.125, "NaN", -2.5 } } }, contents(gpu.read(path "b.csv", COMMA)))
    refuses("read", 'pass {decimal = ","} if it is one number', path "b.csv")
    assert.same({ { 1, "f64", { 1.125, 2.5 } } }, contents(read("1,125\n2,5\n", COMMA)))
    assert.same({ { "a", "i64", { 1 } }, { "b", "i64", { 5 } } }, contents(read("a,b\n1,5\n", COMMA)))
  end)

  it("knows a missing number by its value", function()
    for _, missing in ipairs { "-999", "-999.0", -999, -999.0 } do
      local options = { missing = { missing } }
      assert.same({ "x", "f64", { 0.5, "NaN", "NaN", "NaN" } }, column("0.5|-999|-999.00|-9.99e2", options))
      assert.same({ "x", "f64", { 0.5, "NaN", -999000 } }, column("0,5|-999,0|-999.000", options))
      assert.same({ "x", "f64", { 1, "NaN" } }, column("1|-999", options))
    end
  end)

  it("does not take a separator from inside quotes", function()
    local found = contents(read 'n,"a;b"\n1,"c;d"\n')
    assert.same({ { "n", "i64", { 1 } }, { "a;b", "text", { "c;d" } } }, found)
  end)

  it("is refused with the line and a cure that works, where a guess could be wrong", function()
    local LONG = CLEAN .. "Alta,1,2\n"
    for _, case in ipairs {
      { "line 2 has 'count' in column \"n\", among numbers", CLEAN:gsub("\n", "\n,count,mm\n", 1), { skip = { 2 } } },
      { "line 2 has 'n' in column \"Rain\"", "Place,Rain,\n" .. CLEAN, { skip = 1 } },
      { "line 2 has more than the 2 cells", "Rain, 2024\n" .. CLEAN, { skip = 1 } },
      { "line 5 has only 1 of the table's 3 cells", CLEAN .. "\nSource: us\n\n", { footer = 1 } },
      { "line 4, 'Total', is a row of totals", CLEAN .. "Total,1207,1232.75\n", { footer = 1 } },
      {
        "line 2 has '-1,5' in column \"x\", which may have a decimal comma",
        'town,n,x\nOslo,1200,"-1,5"\nBodø,7,"1234,25"',
        { decimal = "," },
      },
      { "line 1 has text after a closing quote", '"Rain" by town\n' .. CLEAN, { skip = 1 } },
    } do
      refuses_text(case[1], case[2])
      assert.same(VALUES, contents(read(case[2], case[3])), case[1])
    end
    refuses_text("line 5 has '#DIV/0!' in column \"x\"", LONG .. "Moss,2,#DIV/0!\n")
    refuses_text("line 2 has '(1.5)' in column \"x\"", "x\n(1.5)\n(2)\n3\n")
    refuses_text("line 2 has '1 200'", "x\n1 200\n3 400\n5\n")
    refuses_text("line 6 has more than the 3 cells", LONG:gsub("Oslo", '"Os\r\nlo"') .. "Mo, Rana,1,2\n")
    refuses_text("line 3 has a quote that is not closed", CLEAN:gsub("Bod", '"Bod') .. "Alta,1,2\n")
    refuses_text("line 3 is not UTF-8", (CLEAN:gsub("ø", "\xf8"):gsub("\n", "\r\n")))
    refuses_text("line 3 has a zero byte", (CLEAN:gsub("ø", "\0")))
    refuses_text("line 2 has more cells than line 1, and is no clear header", "x\n1,5\n2,5\n")
    refuses_text("UTF-16", "\xff\xfex\0")
    refuses_text("it has no rows", "\n,,\n")
    assert.equal(3, #read(CLEAN .. "Total,1207,1232.75\n", { footer = 0 }).n)
    assert.equal(3, #read(CLEAN .. "Total,5,6\n").n)
  end)

  it("takes 1.234 by the other cells, or by the option", function()
    refuses_text("line 2 has '1.234' in column \"x\", which may be a fraction or thousands", "x;y\n1.234;0\n")
    refuses_text("line 2 has '1,234'", 'x,y\n"1,234",0\n')
    assert.same({ "x", "f64", { 1.234 } }, column("1.234", { decimal = "." }))
    assert.same({ "x", "i64", { 1234 } }, column("1.234", { decimal = "," }))
    assert.same({ "x", "f64", { 1.234, 0.125 } }, column "1.234|0.125")
    assert.same({ "x", "i64", { 1234, 1234567 } }, column "1.234|1.234.567")
    assert.equal(1.234, read("x,y\n1.234,0\n").x[1])
  end)

  it("gives each column its kind", function()
    assert.same({ "x", "f64", { 1, "NaN", "NaN", "NaN", "NaN" } }, column "1||N/A|nan|NAN")
    assert.same({ "x", "f64", { 1, "NaN", "NaN" } }, column("1|?|-999", { missing = { "?", "-999" } }))
    assert.same({ "x", "f64", { -math.huge, 0.5, 5, math.huge } }, column "-Inf|.5|5.|1e999")
    assert.same({ "x", "i64", { 7, 10 } }, column '007|" 10 "')
    assert.same({ "x", "text", { "007", "" } }, column("007|", { text = { "x" } }))
    assert.same({ "x", "text", { "007" } }, column("007", { text = { 1 } }))
    for _, cells in ipairs {
      "9223372036854775808|1",
      "9007199254740993|",
      "NA|SE|1",
      "0x10|1e|1_000|.|-|e5",
      "31.01.2024|1.2.3",
      "5\" disk|it's|'tis",
    } do
      assert.equal(cells, table.concat(column(cells)[3], "|"))
      assert.equal("text", column(cells)[2])
    end
    assert.same({ "x", "text", { '"a" b' } }, column('"a" b', { quotes = false }))
    assert.same({ { "a", "f64", {} }, { "b", "f64", {} } }, contents(read "a,b\n"))
  end)

  it("has a header only if it looks like one", function()
    local saved = gpu.read(FIXTURES .. "savetxt.csv")
    assert.same(
      { { 1, "f64", { -0.5, 0.25 } }, { 2, "f64", { -0.25, 0.5 } }, { 3, "f64", { 0, 0.75 } } },
      contents(saved)
    )
    assert.same({ { 1, "f64", { "NaN", 1 } } }, contents(read "nan\n1\n"))
    assert.same({ { 1, "f64", { 1.5, 3.5 } }, { 2, "f64", { 2.5, 4.5 } } }, contents(read "1,5;2,5\n3,5;4,5\n"))
    for _, text in ipairs {
      "5.1,setosa\n4.9,setosa\n",
      "land,2024\nNO,5\n",
      ",0\n0,5\n",
      "0\n.5\n",
      "0,1\n.5,2\n",
      "0,1,2\n7,8,9\n",
    } do
      refuses_text("line 1 could be a header or a row of values", text)
      assert.same({ 1, 2 }, { #read(text, { header = true })[1], #read(text, { header = false })[1] })
    end
    assert.same({ { 1, "i64", { 0, 0 } }, { 2, "i64", { 1, 2 } } }, contents(read "0,1\n0,2\n"))
    local names = {}
    for name in pairs(read ",a,a,a.1,[s]\n1,2,3,4,5\n") do
      names[#names + 1] = name
    end
    assert.same({ "column1", "a", "a.1", "a.1.1", "[s]" }, names)
  end)

  it("gives a column by name and by place, also after a change", function()
    local t = read(CLEAN)
    assert.is_true(#t == 3 and rawequal(t[2], t.n) and t[4] == nil and t.other == nil)
    t.n, t[3], t.added, t.town = t.n * 2, { true, 0.5 }, { "a", 7 }, nil
    assert.equal(2400, t[2][1])
    gpu.write(path "b.csv", t)
    assert.equal("n,x,added\n2400,1,a\n14,0.5,7\n", shell.read(path "b.csv"))
    assert.error_matches(function() t[9] = {} end, "a new column needs a name")
  end)

  it("is known by its name or by the option, and checks the others", function()
    assert.same(VALUES, contents(gpu.read(shell.write(path "A.TSV", CLEAN))))
    refuses("read", 'pass {format = "csv"}', shell.write(path "a.txt", (CLEAN:gsub(",", " "))))
    refuses("read", 'pass {format = "csv"} too', path "a.txt", { separator = " " })
    assert.same(VALUES, contents(gpu.read(path "a.txt", { format = "csv", separator = " " })))
    for cause, options in pairs {
      ["format must be"] = { format = "xlsx" },
      ["unknown option 'sep'"] = { sep = ";" },
      ["separator must be"] = { separator = ";;" },
      ["decimal must be"] = { decimal = true },
      ["header must be true or false"] = { header = 1 },
      ["skip must be"] = { skip = -1 },
      ["footer must be"] = { footer = "1" },
      ["missing must be a list"] = { missing = "?" },
      ["text names the column 'z'"] = { text = { "z" } },
    } do
      refuses_text(cause, CLEAN, options)
    end
  end)

  it("has limits", function()
    assert.equal(65536, #read(("1,"):rep(65535) .. "1"))
    refuses_text("line 1 has more cells than the limit of 65536", ("1,"):rep(65536) .. "1")
    refuses_text(
      "most of its rows lack",
      "1" .. (","):rep(999) .. "\n" .. ("1\n"):rep(999) .. (","):rep(999) .. "1",
      { header = false, separator = "," }
    )
    shell.output("truncate -s 1073741825 " .. shell.write(path "a.csv", CLEAN))
    refuses("read", "the limit for a table is 1073741824", path "a.csv")
  end)

  it("keeps text from becoming a formula or a number, and gives it back", function()
    local texts = { "=1+1", "+47", "-x", "@y", "\t=z", " =w", "007", "1,5", "'=q", "'tis", "a;=b", "", " pad ", "#1" }
    gpu.write(path "a.csv", { ["=name"] = texts })
    local lines = { "'=name", "'=1+1", "'+47", "'-x", "'@y", '"\'\t=z"', "' =w", "'007", '"\'1,5"', "''=q", "'tis" }
    assert.equal(table.concat(lines, "\n") .. '\n"a;=b"\n""\n" pad "\n"#1"\n', shell.read(path "a.csv"))
    assert.same({ { "=name", "text", texts } }, contents(gpu.read(path "a.csv")))
  end)

  it("gives back every bit of many numbers, in each dialect", function()
    math.randomseed(1)
    local bits, floats = {}, {}
    for i = 1, 40000 do
      bits[i] = math.random(0)
      floats[i] = ("d"):unpack(("j"):pack(bits[i] & ~(1 << 52))) -- finite
    end
    local columns = { i = gpu.array(bits, "i64"), f = gpu.array(floats, "f64") }
    for _, options in ipairs { {}, { decimal = ",", bom = true }, { separator = "|" } } do
      gpu.write(path "a.csv", columns, options)
      local back = gpu.read(path "a.csv")
      assert.is_true(back.i:tobytes() == columns.i:tobytes() and back.f:tobytes() == columns.f:tobytes())
    end
    gpu.write(path "a.csv", { b = { 0.5 }, a = { 0 / 0 } }, { decimal = ",", bom = true })
    assert.equal("\u{feff}a;b\n;0,5\n", shell.read(path "a.csv"))
    gpu.write(path "a.csv", { a = { 0 / 0, 1.0 } })
    assert.same({ { "a", "f64", { "NaN", 1 } } }, contents(gpu.read(path "a.csv")))
  end)

  it("is not written over an old file if it cannot be whole", function()
    for _, case in ipairs {
      { "takes a table of columns", "text" },
      { "there are no columns", {} },
      { "column 'b': it has 2 rows, and the first has 1", { a = { 1 }, b = { 1, 2 } } },
      { "column 'a': it must have one axis, not {1, 1}", { a = gpu.zeros { 1, 1 } } },
      { "column '1': it must be an array or a list, not a number", { 1, 2 } },
      { "one axis or two", gpu.zeros { 1, 1, 1 } },
      { "a cell must be a string, a number or a boolean, not a table", { a = { 1, {} } } },
      { "text must be UTF-8", { a = { "\xff" } } },
      { "must all have names", { { 1 }, a = { 1 } } },
      { "there is no column 'b'", { a = { 1 } }, { columns = { "b" } } },
      { "1 columns, and 2 names", { { 1 } }, { columns = { "a", "b" } } },
      { "must differ", { { 1 } }, { separator = ",", decimal = "," } },
    } do
      refuses("write", case[1], shell.write(path "old.csv", "old"), case[2], case[3])
      assert.equal("old", shell.read(path "old.csv"))
    end
  end)

  it("opens libcsv and libzip only when it needs them", function()
    local code = [[
      local function loaded(name) return io.open("/proc/self/maps"):read("a"):find(name) ~= nil end
      gpu.read "tests/files/fixtures/f32.npy"
      print(loaded "libcsv", loaded "libzip")
      gpu.read "tests/files/fixtures/weather.csv"
      print(loaded "libcsv", loaded "libzip")]]
    assert.equal("false\tfalse\ntrue\tfalse\n", shell.output(shell.gputile .. " --device cpu -e " .. shell.quote(code)))
  end)
end)
