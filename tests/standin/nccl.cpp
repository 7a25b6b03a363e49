// libnccl.so.2. A collective is work on a stream of the stand-in's, and its bytes go between the ranks as files.
//
// The stand-in runs work only when its host waits for it. A rank that has come to a collective therefore waits for
// ever unless the others, too, wait for their GPUs before they next wait for it.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <functional>
#include <sstream>
#include <unistd.h>
#include <vector>

extern "C" int standinQueue(void *stream, const void *from, size_t read, void *to, size_t written,
                            const std::function<void()> *work);

namespace {

enum { SUCCESS, CUDA_ERROR, SYSTEM_ERROR, INVALID_ARGUMENT = 4, INVALID_USAGE };
enum { SUM, PROD, MAX, MIN };
enum { U8 = 1, I32, U32, I64, U64, F32 = 7, F64, BF16 };

struct Id {
  char folder[128];
};

struct Comm {
  std::string folder;
  int rank, size;
  std::vector<int> sent, received; // counts of messages, by partner

  std::string path(int from, int to, int number) const {
    return folder + "/" + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number);
  }
  void send(int to, const void *data, size_t bytes) {
    std::string name = path(rank, to, sent[to]++), draft = name + ".part";
    std::ofstream(draft).write((const char *)data, (std::streamsize)bytes);
    rename(draft.c_str(), name.c_str());
  }
  void receive(int from, void *data, size_t bytes) {
    std::string name = path(from, rank, received[from]++);
    while (access(name.c_str(), F_OK)) usleep(200);
    std::string message = (std::ostringstream() << std::ifstream(name).rdbuf()).str();
    if (message.size() != bytes) abort();
    memcpy(data, message.data(), bytes);
    unlink(name.c_str());
  }
};

struct Bf16 {
  uint16_t bits;
  Bf16() = default;
  Bf16(float x) {
    uint32_t word;
    memcpy(&word, &x, sizeof word);
    bits = (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  operator float() const {
    float x;
    uint32_t word = (uint32_t)bits << 16;
    return memcpy(&x, &word, sizeof x), x;
  }
};

// The sends of a group go before its receives, which would else wait for each other.
bool grouping;
std::vector<std::function<int()>> receives;

int queue(void *stream, const void *from, size_t read, void *to, size_t written, const std::function<void()> &work) {
  return standinQueue(stream, from, read, to, written, &work) ? CUDA_ERROR : SUCCESS;
}

// Rank r gets the reduction of the elements from r * step on.
template <class T> int reduce(const T *from, T *to, size_t count, size_t step, int op, Comm *comm, void *stream) {
  size_t bytes = count * sizeof(T);
  return queue(stream, from, bytes + (comm->size - 1) * step * sizeof(T), to, bytes, [=] {
    for (int rank = 0; rank < comm->size; rank++) comm->send(rank, from + rank * step, bytes);
    comm->receive(0, to, bytes);
    std::vector<T> part(count);
    for (int rank = 1; rank < comm->size; rank++) {
      comm->receive(rank, part.data(), bytes);
      std::transform(to, to + count, part.begin(), to, [=](T a, T b) -> T {
        return op == SUM ? T(a + b) : op == PROD ? T(a * b) : op == MAX ? std::max(a, b) : std::min(a, b);
      });
    }
  });
}

int reduce_as(int type, const void *from, void *to, size_t count, size_t step, int op, Comm *comm, void *stream) {
  auto as = [&](auto zero) {
    return reduce((const decltype(zero) *)from, (decltype(zero) *)to, count, step, op, comm, stream);
  };
  switch (type) {
  case I32: return as(int32_t());
  case U32: return as(uint32_t());
  case I64: return as(int64_t());
  case U64: return as(uint64_t());
  case F32: return as(0.0f);
  case F64: return as(0.0);
  case BF16: return as(Bf16());
  default: return INVALID_ARGUMENT;
  }
}

} // namespace

#pragma GCC visibility push(default)
extern "C" {

const char *ncclGetErrorString(int code) { return code == CUDA_ERROR ? "unhandled cuda error" : "invalid usage"; }

int ncclGetUniqueId(Id *id) {
  const char *under = getenv("TMPDIR");
  snprintf(id->folder, sizeof id->folder, "%s/standin-nccl-XXXXXX", under ? under : "/tmp");
  return mkdtemp(id->folder) ? SUCCESS : SYSTEM_ERROR;
}

int ncclCommInitRank(Comm **comm, int size, Id id, int rank) {
  *comm = new Comm{id.folder, rank, size, std::vector<int>(size), std::vector<int>(size)};
  return access(id.folder, W_OK) ? INVALID_ARGUMENT : SUCCESS;
}

int ncclCommDestroy(Comm *comm) {
  rmdir(comm->folder.c_str());
  delete comm;
  return SUCCESS;
}

int ncclAllReduce(const void *from, void *to, size_t count, int type, int op, Comm *comm, void *stream) {
  return reduce_as(type, from, to, count, 0, op, comm, stream);
}

int ncclReduceScatter(const void *from, void *to, size_t count, int type, int op, Comm *comm, void *stream) {
  return reduce_as(type, from, to, count, count, op, comm, stream);
}

int ncclAllGather(const void *from, char *to, size_t count, int type, Comm *comm, void *stream) {
  if (type != U8) return INVALID_ARGUMENT;
  return queue(stream, from, count, to, count * comm->size, [=] {
    for (int rank = 0; rank < comm->size; rank++) comm->send(rank, from, count);
    for (int rank = 0; rank < comm->size; rank++) comm->receive(rank, to + rank * count, count);
  });
}

int ncclBroadcast(const void *from, void *to, size_t count, int type, int root, Comm *comm, void *stream) {
  if (type != U8 || root < 0 || root >= comm->size) return INVALID_ARGUMENT;
  return queue(stream, from, count, to, count, [=] {
    for (int rank = 0; comm->rank == root && rank < comm->size; rank++) comm->send(rank, from, count);
    comm->receive(root, to, count);
  });
}

int ncclGroupStart() { return grouping = true, SUCCESS; }

int ncclSend(const void *from, size_t count, int type, int peer, Comm *comm, void *stream) {
  if (type != U8 || !grouping || peer < 0 || peer >= comm->size) return INVALID_USAGE;
  return queue(stream, from, count, nullptr, 0, [=] { comm->send(peer, from, count); });
}

int ncclRecv(void *to, size_t count, int type, int peer, Comm *comm, void *stream) {
  if (type != U8 || !grouping || peer < 0 || peer >= comm->size) return INVALID_USAGE;
  receives.emplace_back([=] { return queue(stream, nullptr, 0, to, count, [=] { comm->receive(peer, to, count); }); });
  return SUCCESS;
}

int ncclGroupEnd() {
  int code = SUCCESS;
  for (const auto &receive : receives) code = std::max(code, receive());
  receives.clear();
  grouping = false;
  return code;
}
}
#pragma GCC visibility pop
