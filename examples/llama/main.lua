-- Chats with a Llama. README.md says where to get one.
package.path = (arg[0]:match "^.*/" or "./") .. "../?.lua;" .. package.path
local chat = require "llama.chat"
local generate = require "llama.generate"
local gpu = require "gpu"
local model = require "llama.model"
local tokeniser = require "tokeniser.json"
local weights = require "llama.weights"

local USAGE = [[
usage: gputile examples/llama/main.lua MODEL_DIR ["message"] [OPTION VALUE]...
It replies to the message, or else to each line of its input.
  --system TEXT     start the chat with this instruction
  --continue TEXT   no chat: continue this text
  --tokens N        write at most N tokens in a reply (default 500)
  --top-k K         choose among the K likeliest, up to 256; 1 is greedy (default 40)
  --temperature T   above 1 is bolder, below 1 is tamer (default 0.6)
  --seed N          the same seed gives the same text (default: a new one)
  --context N       make room for N tokens in all (default 4096, or the model's limit if that is less)
  --dtype D         f32, f16 or bf16 (default: bf16 on a GPU, f32 on the CPU)]]

local function whole(least, most)
  return function(text)
    local n = math.tointeger(tonumber(text))
    return n and n >= least and n <= most and n
  end
end

-- Each gives the value of an option's text, if it is valid.
local OPTIONS = {
  system = tostring,
  continue = tostring,
  tokens = whole(0, math.huge),
  top_k = whole(1, 256),
  temperature = function(text) return (tonumber(text) or 0) > 0 and tonumber(text) end,
  seed = whole(-math.huge, math.huge),
  context = whole(1, math.huge),
  dtype = function(text) return (text == "f32" or text == "f16" or text == "bf16") and text end,
}

local function misuse(format, ...) error(format:format(...) .. "\n" .. USAGE, 0) end

local function parse(folder, ...)
  if not folder or folder:find "^%-%-" then misuse "name a model's folder" end
  if ... == "--help" then error(USAGE, 0) end
  local words = { ... }
  local options = { folder = folder, tokens = 500, top_k = 40, temperature = 0.6, seed = math.random(0) }
  if words[1] and not words[1]:find "^%-%-%a" then options.message = table.remove(words, 1) end
  for i = 1, #words, 2 do
    local name, text = (words[i]:match "^%-%-(.*)" or ""):gsub("-", "_"), words[i + 1]
    if name == "" then misuse("'%s' is no option: put a message of several words in quotes", words[i]) end
    if name == "temperature" and tonumber(text or "") == 0 then
      misuse("--temperature cannot be '%s': for the likeliest token, give --top-k 1", text)
    end
    if not OPTIONS[name] then misuse("there is no option '%s'", words[i]) end
    if not text then misuse("%s needs a value", words[i]) end
    options[name] = OPTIONS[name](text) or misuse("%s cannot be '%s'", words[i], text)
  end
  if options.continue and (options.message or options.system) then misuse "--continue takes no message or --system" end
  return options
end

local function main(...)
  local options = parse(...)
  local folder = options.folder
  local parameters = weights.read(folder, options.dtype or gpu.device().id == "cpu" and "f32" or "bf16")
  local context = options.context or math.min(4096, parameters.context)
  if context > parameters.context then
    error(("--context is %d, and this model takes at most %d"):format(context, parameters.context), 0)
  end
  local llama, vocabulary, prefix = model.new(parameters, context), tokeniser.read(folder .. "/tokenizer.json")
  local stops = chat.stops(folder, vocabulary)
  if os.getenv "GPUTILE_RECORD" then llama:warm_up() end -- so that the bundle serves any prompt
  gpu.seed(options.seed)
  io.stdout:setvbuf "no"

  -- Prints `lead` and the sequel of the ids, and gives the sequel.
  local function write_after(ids, lead)
    local sequel, parts = generate(llama, ids, options), {}
    io.write(lead)
    for id in sequel do
      if stops[id] then break end
      table.insert(parts, vocabulary:decode(id))
      io.write(parts[#parts])
    end
    io.write "\n"
    return table.concat(parts)
  end

  if options.continue then
    local ids = vocabulary:encode(options.continue)
    return write_after(table.move(ids, 1, #ids, #prefix + 1, prefix), options.continue)
  end
  local render, messages = chat.template(folder), { options.system and { role = "system", content = options.system } }
  local function reply_to(message)
    local valid, bad_byte = utf8.len(message)
    if not valid then error(("the message is not UTF-8, from byte %d on"):format(bad_byte), 0) end
    table.insert(messages, { role = "user", content = message })
    local reply = write_after(vocabulary:encode(render(messages)), "")
    while not utf8.len(reply) do -- a reply may stop in the middle of a character
      local _, at = utf8.len(reply)
      reply = reply:sub(1, at - 1) .. reply:sub(at + 1)
    end
    table.insert(messages, { role = "assistant", content = reply })
  end
  if options.message then return reply_to(options.message) end
  for line in function() return io.stderr:write "> " and io.read() end do
    if line:find "%S" then reply_to(line) end
  end
  io.stderr:write "\n"
end

local ok, problem = pcall(main, ...)
if not ok then
  io.stderr:write("llama: ", tostring(problem):gsub("^[^\n]-%.lua:%d+: cannot read", "cannot read"), "\n")
  os.exit(1)
end
