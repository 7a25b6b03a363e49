-- .csv and .tsv: tables of numbers and text.

---@type gpu.files.Format
return {
  read_options = {
    decimal = true,
    footer = true,
    header = true,
    missing = true,
    quotes = true,
    separator = true,
    skip = true,
    text = true,
  },
  options = { bom = true, columns = true, decimal = true, separator = true },
  read = function(...) return require "gpu.files.csv.read"(...) end,
  write = function(...) return require "gpu.files.csv.write"(...) end,
}
