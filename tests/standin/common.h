// What the stand-in driver and the stand-in NVRTC share.
#pragma once

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <unistd.h>

namespace standin {

// A "cubin" is this header, a shared object for the host, and the CUDA C that it was built from.
struct Image {
  static constexpr char MAGIC[8] = "standin";
  static constexpr char PTX[] = "// standin ptx "; // and then the image in hexadecimal, which any later GPU runs
  char magic[8];
  int sm;
  unsigned object_bytes, source_bytes;
};

inline double setting(const char *name, double fallback) {
  const char *text = getenv(name);
  return text && *text ? atof(text) : fallback;
}

// Logs a call to the file STANDIN_LOG, and returns the error that STANDIN_FAIL asks of it, or 0.
inline int note_call(const char *function) {
  static FILE *const log = getenv("STANDIN_LOG") ? fopen(getenv("STANDIN_LOG"), "ae") : nullptr;
  static const char *const failure = getenv("STANDIN_FAIL");
  static std::atomic<int> calls;
  if (log) fprintf(log, "%s\n", function), fflush(log);
  char name[64];
  int nth = 0, code = 2;
  if (!failure || sscanf(failure, "%63[^:]:%d:%d", name, &nth, &code) < 1 || strcmp(name, function)) return 0;
  return ++calls == nth || nth == 0 ? code : 0;
}

inline std::string read_all(FILE *file) {
  std::string text;
  char buffer[16384];
  while (size_t count = fread(buffer, 1, sizeof buffer, file)) text.append(buffer, count);
  return text;
}

// Returns whether the command succeeded. `output` gets both of its streams.
inline bool run_command(const std::string &command, std::string &output) {
  // NOLINTNEXTLINE(cert-env33-c)
  FILE *pipe = popen(("LD_PRELOAD= " + command + " 2>&1").c_str(), "re");
  if (!pipe) return false;
  output = read_all(pipe);
  return pclose(pipe) == 0;
}

struct TemporaryFile {
  std::string path = std::string(getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp") + "/standin-XXXXXX";

  explicit TemporaryFile(const std::string &content) {
    FILE *file = fdopen(mkstemp(path.data()), "w");
    if (!file || fwrite(content.data(), 1, content.size(), file) != content.size()) perror(path.c_str());
    if (file) fclose(file);
  }
  TemporaryFile(const TemporaryFile &) = delete;
  ~TemporaryFile() { unlink(path.c_str()); }
};

} // namespace standin
