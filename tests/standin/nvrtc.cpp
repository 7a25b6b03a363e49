// An NVRTC that builds the text after END_OF_PTX for the host. Lines keep the numbers that they have in the source.
#include <algorithm>
#include <dlfcn.h>
#include <filesystem>
#include <regex>
#include <sstream>

#include "common.h"

using namespace standin;

namespace {

enum { SUCCESS = 0, INVALID_OPTION = 5, COMPILATION = 6 };

struct Program {
  std::string source, log, image, ptx, function; // the last, if the user wrote the source
};

constexpr int ARCHS[] = {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121};
constexpr char END_OF_PTX[] = "// ---- No PTX below this line"; // as in emit.h

// Frame pointers and calls that stay calls let the driver find a kernel's line. memory.cpp explains the sanitizer.
// -Og builds almost as fast as -O0, and unlike -O1 it does not split a vector access, whose alignment is checked.
constexpr char COMMAND[] =
    "g++ -std=c++17 -Og -pipe -fPIC -shared -nostdlib -fvisibility=hidden -fno-plt -fno-exceptions -fno-rtti"
    " -fno-asynchronous-unwind-tables -fno-stack-protector -fno-strict-aliasing -fwrapv -ffp-contract=off"
    " -fno-math-errno -g1 -fno-omit-frame-pointer -fno-optimize-sibling-calls -fsanitize=thread"
    " --param=tsan-instrument-func-entry-exit=0 -Werror=return-type -Wno-psabi -fmax-errors=3"
#if __GNUC__ >= 12
    " -ftrivial-auto-var-init=pattern"
#endif
    ;

// Of this library: build/standin in the project.
std::string folder() {
  Dl_info info;
  dladdr(COMMAND, &info);
  return std::filesystem::path(info.dli_fname).parent_path();
}

// The text for g++, or nothing if the source is not one that gputile generates.
std::string host_source(const std::string &source) {
  std::istringstream lines(source);
  std::string text = "#line 1 \"kernel.cu\"\n", line;
  char name[256] = "";
  bool past_ptx = false;
  while (std::getline(lines, line)) {
    int number, start, end;
    // The kernel is renamed, since its address cannot be taken if it shares a name with a function of the prelude.
    if (past_ptx && sscanf(line.c_str(), "KERNEL(%*[^)]) %n%255[A-Za-z0-9_]%n", &start, name, &end) == 1)
      line.replace(start, end - start, "standin_kernel");
    if (past_ptx && sscanf(line.c_str(), " #line %d", &number) != 1) text += line;
    past_ptx |= line == END_OF_PTX;
    text += '\n';
  }
  return *name ? text + "STANDIN_ENTRY(" + name + ")\n" : "";
}

// The user's CUDA C, whose kernel is always called "plain".
std::string plain_source(const Program &program) {
  std::regex dynamic(R"(extern __shared__ (\w+) (\w+)\[\])");
  return "#line 1 \"kernel.cu\"\n" + std::regex_replace(program.source, dynamic, "$1 *$2 = ($1 *)shared_memory()") +
         "\n#define standin_kernel &" + program.function + "\nSTANDIN_ENTRY(plain)\n";
}

// g++ cannot quote a file that does not exist, so the lines that it names are added to its log.
std::string quote_lines(const std::string &log, const std::string &source) {
  std::istringstream messages(log);
  std::string quoted, message, line;
  while (std::getline(messages, message)) {
    quoted += message + "\n";
    int number;
    if (sscanf(message.c_str(), "kernel.cu:%d", &number) != 1 || message.find(" note: ") != std::string::npos) continue;
    for (std::istringstream lines(source); number-- && std::getline(lines, line);) {
    }
    quoted += "    " + line.substr(0, 200) + "\n";
  }
  return quoted;
}

int compile(Program &program, const std::string &arch) {
  int sm = atoi(arch.c_str());
  if (sm < 75) return program.log = "the stand-in needs -arch=sm_75 or later", INVALID_OPTION;
  bool plain = !program.function.empty();
  std::string text = plain ? plain_source(program) : host_source(program.source);
  if (text.empty()) return program.log = "the stand-in needs END_OF_PTX and then a line KERNEL(...) name", COMPILATION;
  TemporaryFile input(text), output("");
  std::string root = "'" + folder() + "/../..'";
  std::string command = COMMAND + (" -DSTANDIN_SM=" + std::to_string(sm));
  if (plain) command += " -DSTANDIN_PLAIN=1";
  // A kernel gets only the instructions that its own source wraps.
  auto wraps = [&](const char *function) { return program.source.find(function) < program.source.find(END_OF_PTX); };
  if (sm >= 80 && wraps("copy_async(")) command += " -DSTANDIN_AMPERE=1";
  if (sm >= 90 && wraps("elect_one(")) command += " -DSTANDIN_TMA=1";
  if (arch == "90a" && wraps("wgmma_fence(")) command += " -DSTANDIN_WGMMA=1";
  if (sm >= 90 && wraps("sync_cluster(")) command += " -DSTANDIN_CLUSTERS=1";
  command += " -I" + root + "/src -include " + root + "/tests/standin/prelude.h -o '" + output.path + "' -x c++ '" +
             input.path + "' -x none " + root + "/build/standin/libcuda.so.1 -lm -lc";
  bool built = run_command(command, program.log);
  program.log = quote_lines(program.log, program.source);
  FILE *file = built ? fopen(output.path.c_str(), "re") : nullptr;
  if (!file) return COMPILATION;
  std::string object = read_all(file);
  fclose(file);
  Image header = {{}, sm, (unsigned)object.size(), (unsigned)program.source.size()};
  std::copy_n(Image::MAGIC, sizeof header.magic, header.magic);
  program.image = std::string((const char *)&header, sizeof header) + object + program.source;
  return SUCCESS;
}

// g++ takes some text that NVRTC refuses, and never sees the PTX. ptxas reports a serialised wgmma only in its log.
int compile_for_real(const char *path, Program &program, int count, const char *const *options) {
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL), *real;
  if (!library) return program.log = dlerror(), COMPILATION;
  auto call = [&](const char *name, auto... values) {
    return ((int (*)(decltype(values)...))dlsym(library, name))(values...);
  };
  call("nvrtcCreateProgram", &real, program.source.c_str(), "kernel.cu", 0, nullptr, nullptr);
  int result = call("nvrtcCompileProgram", real, count, options);
  size_t bytes = 1;
  call("nvrtcGetProgramLogSize", real, &bytes);
  program.log.resize(bytes - 1);
  call("nvrtcGetProgramLog", real, program.log.data());
  call("nvrtcDestroyProgram", &real);
  if (!result && program.log.find("C75") != std::string::npos) fputs(program.log.c_str(), stderr);
  return result;
}

} // namespace

#pragma GCC visibility push(default)
extern "C" {

int nvrtcVersion(int *major, int *minor) { return *major = 13, *minor = 0, SUCCESS; }

int nvrtcGetNumSupportedArchs(int *count) { return *count = std::size(ARCHS), SUCCESS; }
int nvrtcGetSupportedArchs(int *archs) { return std::copy(std::begin(ARCHS), std::end(ARCHS), archs), SUCCESS; }

const char *nvrtcGetErrorString(int result) {
  return result == SUCCESS          ? "NVRTC_SUCCESS"
         : result == INVALID_OPTION ? "NVRTC_ERROR_INVALID_OPTION"
         : result == COMPILATION    ? "NVRTC_ERROR_COMPILATION"
                                    : "NVRTC_ERROR unknown";
}

int nvrtcCreateProgram(Program **program, const char *source, const char *, int, const char *const *,
                       const char *const *) {
  return *program = new Program{source, "", "", "", ""}, SUCCESS;
}

int nvrtcDestroyProgram(Program **program) { return delete *program, *program = nullptr, SUCCESS; }

int nvrtcAddNameExpression(Program *program, const char *function) { return program->function = function, SUCCESS; }
int nvrtcGetLoweredName(Program *, const char *, const char **name) { return *name = "plain", SUCCESS; }

int nvrtcCompileProgram(Program *program, int count, const char *const *options) {
  if (int failure = note_call("nvrtcCompileProgram")) return failure;
  if (const char *path = getenv("STANDIN_REAL_NVRTC"))
    if (int result = compile_for_real(path, *program, count, options)) return result;
  char arch[8] = "";
  for (int i = 0; i < count; i++) sscanf(options[i], "-arch=sm_%7s", arch);
  int result = compile(*program, arch);
  if (result || std::count(options, options + count, std::string("-lineinfo"))) return result;
  program->ptx = Image::PTX;
  for (unsigned char byte : program->image)
    program->ptx += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  return SUCCESS;
}

int nvrtcGetProgramLogSize(Program *program, size_t *bytes) { return *bytes = program->log.size() + 1, SUCCESS; }
int nvrtcGetProgramLog(Program *program, char *log) {
  return memcpy(log, program->log.c_str(), program->log.size() + 1), SUCCESS;
}
int nvrtcGetCUBINSize(Program *program, size_t *bytes) { return *bytes = program->image.size(), SUCCESS; }
int nvrtcGetCUBIN(Program *program, char *image) { return program->image.copy(image, std::string::npos), SUCCESS; }
// Only a bundle gets anything in place of PTX: a spec that wants to read it needs the real NVRTC.
int nvrtcGetPTXSize(Program *program, size_t *bytes) { return *bytes = program->ptx.size() + 1, SUCCESS; }
int nvrtcGetPTX(Program *program, char *ptx) {
  return memcpy(ptx, program->ptx.c_str(), program->ptx.size() + 1), SUCCESS;
}
}
#pragma GCC visibility pop
