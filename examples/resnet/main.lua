-- Names what is in a photograph. README.md says where to get the model.
package.path = (arg[0]:match "^.*/" or "./") .. "../?.lua;" .. package.path
local gpu = require "gpu"
local new_model = require "resnet.model"
local prepare = require "resnet.pixels"

local function main(folder, path)
  if not path then error("usage: gputile examples/resnet/main.lua MODEL_DIR PHOTOGRAPH", 0) end
  local pixels = prepare(gpu.read(path, { dtype = "f32" }), gpu.read(folder .. "/preprocessor_config.json"))
  local config = gpu.read(folder .. "/config.json")
  local logits = new_model(config, gpu.read(folder .. "/model.safetensors"), "f32")(pixels:unsqueeze(1))[1]
  local chances, classes = logits:softmax():topk(math.min(#logits, 5))
  for i = 1, #classes do
    print(("%5.1f%%  %s"):format(100 * chances[i], config.id2label[tostring(classes[i] - 1)]))
  end
end

local ok, problem = pcall(main, ...)
if not ok then
  io.stderr:write("resnet: ", tostring(problem):gsub("^[^\n]-%.lua:%d+: cannot read", "cannot read"), "\n")
  os.exit(1)
end
