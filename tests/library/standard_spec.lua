-- The functions of the Python array API standard, 2024.12.
local gpu = require "gpu"

-- `theirs=ours` where the name differs. An operator goes by its metamethod.
local CORE = [[
arange asarray=array empty empty_like eye full full_like linspace meshgrid ones ones_like tril triu zeros zeros_like
astype can_cast finfo iinfo isdtype result_type
abs acos acosh add=__add asin asinh atan atan2 atanh bitwise_and=__band bitwise_left_shift=__shl bitwise_invert=__bnot
bitwise_or=__bor bitwise_right_shift=__shr bitwise_xor=__bxor ceil clip=clamp copysign cos cosh divide=__div equal=eq
exp expm1 floor floor_divide=__idiv greater=gt greater_equal=ge hypot isfinite isinf isnan less=lt less_equal=le log
log1p log2 log10 logaddexp logical_and logical_not logical_or logical_xor maximum minimum multiply=__mul negative=__unm
nextafter not_equal=ne positive=clone pow=__pow reciprocal remainder=__mod round sign signbit sin sinh square sqrt
subtract=__sub tan tanh trunc conj imag real
take take_along_axis=take_along matmul matrix_transpose=transpose tensordot vecdot
broadcast_arrays broadcast_to=broadcast concat=cat expand_dims=unsqueeze flip moveaxis permute_dims=permute
repeat=repeat_each reshape roll squeeze stack tile unstack
argmax argmin count_nonzero nonzero searchsorted where unique_all unique_counts unique_inverse unique_values
argsort sort cumulative_prod=cumprod cumulative_sum=cumsum max mean min prod std sum var all any diff
]]

local OPTIONAL = {
  {
    table = "fft",
    names = "fft ifft fftn ifftn rfft irfft rfftn irfftn hfft ihfft fftfreq rfftfreq fftshift ifftshift",
  },
  {
    table = "linalg",
    names = "cholesky cross det diagonal eigh eigvalsh inv matmul matrix_norm matrix_power matrix_rank \z
      matrix_transpose outer pinv qr slogdet solve svd svdvals tensordot trace vecdot vector_norm",
  },
}

describe("the array API standard", function()
  it("has each function of its core here, and in the manual if the name differs", function()
    local operators = getmetatable(gpu.zeros(1, { device = "cpu" }))
    local file <close> = assert(io.open "docs/coming-from.md")
    local manual = file:read "a"
    for theirs, ours in CORE:gmatch "([%w_]+)=?([%w_]*)" do
      assert.is_function(operators[ours] or gpu[ours == "" and theirs or ours], theirs)
      if ours ~= "" then assert.truthy(manual:find(theirs:gsub("^bitwise", "") .. "`", 1, true), theirs) end
    end
  end)

  it("has from_dlpack in the interface for C", function()
    local header <close> = assert(io.open "src/gputile.h")
    assert.matches("GPUTILE_API int gputile_from_dlpack(", header:read "a", 1, true)
  end)

  for _, part in ipairs(OPTIONAL) do
    for name in part.names:gmatch "%S+" do
      it(("has %s.%s"):format(part.table, name), function() assert.is_function(gpu[part.table][name]) end)
    end
  end
end)
