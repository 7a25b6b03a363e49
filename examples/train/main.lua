-- Trains GPT-2 on a text file. README.md shows how.
package.path = (arg[0]:match "^.*/" or "./") .. "../?.lua;" .. package.path
local gpu = require "gpu"
local group = require("gpu.distributed").join()
local folder = require "train.folder"
local model = require "train.model"
local read_config = require "gpt2.config"
local tokeniser = require "gpt2.tokeniser"

local USAGE = [[
usage: gputile examples/train/main.lua TEXT_FILE MODEL_DIR [OPTION VALUE]...
  --size S           tiny, or small, which is GPT-2's own (default tiny)
  --vocabulary DIR   take vocab.json and merges.txt from there (default: a token for each byte)
  --from DIR         start from that model, with its size and vocabulary
  --steps N          train until there have been N steps (default 1000)
  --batch N          rows of text in a step, for each process (default 16)
  --length N         tokens in a row (default: as many as the model takes)
  --lr X             the greatest learning rate (default: 0.4 over the model's width)
  --dtype D          of the products: f32 or bf16 (default: bf16 on a GPU, f32 on the CPU)
  --every N          steps between checkpoints (default 200)
  --seed N           of the first weights (default 1)]]

local function count(text) return (math.tointeger(tonumber(text)) or 0) > 0 and math.tointeger(tonumber(text)) end
local function path(text) return text ~= "" and text end

-- Each gives the value of an option's text, if it is valid.
local OPTIONS =
  { vocabulary = path, from = path, steps = count, batch = count, length = count, every = count, seed = count }
function OPTIONS.size(text) return folder.SIZES[text] and text end
function OPTIONS.lr(text) return (tonumber(text) or 0) > 0 and tonumber(text) end
function OPTIONS.dtype(text) return (text == "f32" or text == "bf16") and text end

local function read_options(...)
  local words, options = { ... }, { size = "tiny", steps = 1000, batch = 16, every = 200, seed = 1 }
  for i = 1, #words, 2 do
    local name, text = words[i]:match "^%-%-(.*)", words[i + 1] or ""
    if not OPTIONS[name] then error(("there is no option '%s'\n%s"):format(words[i], USAGE), 0) end
    options[name] = OPTIONS[name](text) or error(("%s cannot be '%s'\n%s"):format(words[i], text, USAGE), 0)
  end
  return options
end

-- Up over the first twentieth of the steps, and then down along a cosine to a tenth.
local function schedule(done) return math.min(20 * done, 0.55 + 0.45 * math.cos(math.pi * done)) end

-- Where the nth row of a run starts. The golden ratio spreads them evenly, with no state to save.
local function start_of(n, places) return math.floor(n * 0.6180339887498949 % 1 * places) + 1 end

local function main(text_file, out, ...)
  if not out then error("name a text file, and a folder for the model\n" .. USAGE, 0) end
  local options, text, leads = read_options(...), folder.read_text(text_file), group.rank == 1
  local resumes = folder.has_checkpoint(out)
  if leads and not resumes then folder.create(out, options) end
  group:barrier()

  local config = read_config(out .. "/config.json")
  if config.tie_word_embeddings == false then error("the model must tie its head to its embeddings", 0) end
  local batch, length = options.batch, math.min(options.length or math.huge, config.n_positions)
  local ids = tokeniser.load(out):encode(text)
  if #ids <= length then error(("%s has %d tokens, and a row takes %d"):format(text_file, #ids, length + 1), 0) end
  local windows = gpu.array(ids, "i32"):windows(1, length + 1)

  gpu.seed(options.seed)
  local parameters, lr, loss, starts = model.new(config), gpu.zeros(1), gpu.zeros(1), gpu.ones(batch, "i64")
  local dtype = options.dtype or gpu.device().id == "cpu" and "f32" or "bf16"
  local optimiser, train = model.trainer(parameters, config, dtype, lr)
  local losses = resumes and folder.resume(out, parameters, optimiser) or {}
  if options.from and not resumes then folder.load_weights(options.from .. "/model.safetensors", parameters) end
  local graph = gpu.capture(function() train(windows:take(starts, 1), loss) end)

  local began, first = os.time(), #losses + 1
  for step = first, options.steps do
    local list = {}
    for row = 1, batch do
      list[row] = start_of(((step - 1) * group.size + group.rank - 1) * batch + row, #windows)
    end
    starts:copy(list)
    lr[1] = (options.lr or (0.4 / config.n_embd)) * schedule(step / options.steps)
    graph:launch()
    losses[step] = loss[1]
    if losses[step] ~= losses[step] then error(("the loss of step %d is NaN: try a lower --lr"):format(step), 0) end
    if leads then
      local rate = (step - first + 1) * group.size * batch * length // math.max(os.time() - began, 1)
      io.stderr:write(
        ("\rstep %d of %d, loss %.4f, %d tokens a second "):format(step, options.steps, losses[step], rate)
      )
      if step % options.every == 0 or step == options.steps then
        folder.save(out, parameters, optimiser, losses)
        folder.export(out, parameters)
      end
    end
  end
  if not leads then return end
  if first > options.steps then folder.export(out, parameters) end -- the last run may have been killed before that
  io.stderr:write "\n"
  gpu.plot(losses, { title = "Loss", xlabel = "step" })
  gpu.plot(losses, { title = "Loss", xlabel = "step", file = out .. "/loss.svg" })
end

local ok, problem = pcall(main, ...)
if not ok then
  io.stderr:write("train: ", tostring(problem):gsub("^[^\n]-%.lua:%d+: cannot", "cannot"), "\n")
  os.exit(1)
end
