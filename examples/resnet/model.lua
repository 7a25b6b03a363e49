-- A residual network, from the config and the tensors that `transformers` saves for one.
local gpu = require "gpu"

-- A convolution with the batch normalisation after it folded in, and its channels moved last.
local function read_layer(tensor, prefix, stride, dtype)
  local function norm(name) return tensor(prefix .. ".normalization." .. name):astype "f32" end
  local scale = norm "weight" / (norm "running_var" + 1e-5):sqrt()
  local weights = tensor(prefix .. ".convolution.weight"):permute { 1, 3, 4, 2 }
  local bias = (norm "bias" - norm "running_mean" * scale):astype(dtype)
  weights = gpu.empty(weights.shape, dtype):copy(weights * scale:reshape { -1, 1, 1, 1 })
  local options = { stride = stride, padding = weights.shape[2] // 2 }
  return function(x) return gpu.conv(x, weights, options) + bias end
end

local function read_block(tensor, prefix, config, stride, has_shortcut, dtype)
  local is_basic, layers = config.layer_type == "basic", {}
  local strided = (is_basic or config.downsample_in_bottleneck) and 1 or 2
  for i = 1, is_basic and 2 or 3 do
    layers[i] = read_layer(tensor, ("%s.layer.%d"):format(prefix, i - 1), i == strided and stride or 1, dtype)
  end
  local shortcut = has_shortcut and read_layer(tensor, prefix .. ".shortcut", stride, dtype)
  return function(x)
    local residual = shortcut and shortcut(x) or x
    for i = 1, #layers - 1 do
      x = layers[i](x):relu()
    end
    return (layers[#layers](x) + residual):relu()
  end
end

-- Gives a function from pixels {batch, height, width, 3} to logits {batch, classes}, both of that dtype.
---@param config table
---@param tensors table<string, gpu.Array>
---@param dtype string
---@return fun(pixels: gpu.Array): gpu.Array
return function(config, tensors, dtype)
  if config.model_type ~= "resnet" or config.hidden_act ~= "relu" then
    error("the model_type must be resnet, and the hidden_act relu", 0)
  end
  local function tensor(name) return tensors[name] or error("the model has no tensor " .. name, 0) end
  local stem, blocks = read_layer(tensor, "resnet.embedder.embedder", 2, dtype), {}
  for stage, depth in ipairs(config.depths) do
    local widens = config.hidden_sizes[stage] ~= (config.hidden_sizes[stage - 1] or config.embedding_size)
    for i = 1, depth do
      local prefix = ("resnet.encoder.stages.%d.layers.%d"):format(stage - 1, i - 1)
      local stride = i == 1 and (stage > 1 or config.downsample_in_first_stage) and 2 or 1
      blocks[#blocks + 1] = read_block(tensor, prefix, config, stride, stride > 1 or i == 1 and widens, dtype)
    end
  end
  local head, bias = tensor("classifier.1.weight"):astype(dtype), tensor("classifier.1.bias"):astype(dtype)

  return gpu.fuse(function(pixels)
    local x = stem(pixels):relu():max_pool(3, { stride = 2, padding = 1 })
    for _, block in ipairs(blocks) do
      x = block(x)
    end
    return gpu.matmul(x:mean({ 2, 3 }, { keep = false }):astype(dtype), head:transpose()) + bias
  end)
end
