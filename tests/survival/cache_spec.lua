-- The cache by itself, through a program that checks each of the four entries that it loads.
local shell = require "cli.shell"

describe("the cache", function()
  local path = shell.scratch()
  local function command(name, rounds) return ("GPUTILE_CACHE=%s build/cache_user %d"):format(path(name), rounds) end
  local function hits(folder) return tonumber(shell.output(command(folder, 1))) end
  local function files(folder) return tonumber(shell.output(("ls %s | wc -l"):format(path(folder)))) end

  it("never shows a part of an entry to sixteen processes that rewrite it", function()
    local counts = shell.output(("seq 16 | xargs -P 16 -I@ env %s"):format(command("crowd", 5)))
    assert.equal(16, select(2, counts:gsub("\n", "")))
    for count in counts:gmatch "%d+" do
      assert.is_true(tonumber(count) >= 16, "a load missed after its process's own store")
    end
    assert.equal(4, files "crowd")
  end)

  it("is none the worse for a process killed in mid-write", function()
    assert.equal(0, hits "killed")
    local entry = shell.output(("ls -d %s/* | head -n 1"):format(path "killed")):sub(1, -2)
    shell.write(entry .. ".Draft1", shell.read(entry):sub(1, 999))
    -- Python ignores the signal, and so would whatever it starts.
    local limited = "(ulimit -c 0; ulimit -f 0; exec env --default-signal=XFSZ %s); exit $?"
    local _, _, status = shell.run(limited:format(command("killed", 1)))
    assert.is_true(status > 128, "the write should have raised SIGXFSZ")
    assert.same({ 6, 4 }, { files "killed", hits "killed" })
  end)

  it("keeps its old entries on a full disk, and leaves nothing else", function()
    local full = "trap '' XFSZ; ulimit -f 8; "
    assert.equal("0\n", shell.output(full .. command("full", 2)))
    assert.same({ 0, 0 }, { files "full", hits "full" })
    assert.equal("8\n", shell.output(full .. command("full", 2)))
    assert.equal(4, files "full")
  end)

  it("passes over a folder that cannot be written, and no HOME", function()
    assert.equal("0\n", shell.output "GPUTILE_CACHE=/proc/self build/cache_user 2")
    assert.equal("0\n", shell.output "env -u HOME -u XDG_CACHE_HOME -u GPUTILE_CACHE build/cache_user 2")
  end)

  it("replaces an entry that is cut, grown, misnamed, open to others or no file", function()
    hits "damaged"
    for _, damage in ipairs {
      "truncate -s 0 $1",
      "truncate -s 5000 $1",
      "echo >>$1",
      "cp $2 $1",
      "chmod o+w $1",
      "rm $1 && mkfifo $1",
    } do
      shell.output(("set -- %s/* && %s"):format(path "damaged", damage))
      assert.same({ 3, 4 }, { hits "damaged", hits "damaged" }, damage)
    end
  end)
end)
