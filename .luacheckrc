std = "lua54"
max_line_length = 120
exclude_files = { "build", ".offline" }
files["tests"] = { std = "+busted" }
files["rocks/*.rockspec"] = { std = "rockspec" }
files["examples/embed/luajit.lua"] = { std = "luajit" }
