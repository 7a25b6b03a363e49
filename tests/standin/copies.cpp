// Asynchronous copies, barriers in memory and tensor maps. Every copy happens as late as is legal.
#include <list>
#include <map>

#include "machine.h"

namespace standin {
namespace {

struct Copy {
  u32 to;
  const void *from;
  int bytes;
  Site site;
};

struct Map {
  static constexpr u64 MAGIC = 0x70616d726f736e65;
  u64 magic;
  char *base;
  u64 extents[5], strides[5]; // strides[0] is the size of an element
  u16 box[5], rank, swizzle_bytes, data_type;
};
static_assert(sizeof(Map) <= sizeof(TensorMap));

struct Box {
  Map map;
  i32 first[5];
  u32 offset;
  Site site;
  bool adds = false;
};

struct Sent {
  u32 to, words[4];
  Site site;
};

struct Barrier {
  static constexpr u64 MAGIC = 0xfffe7265697272ba; // in shared memory, where a stray write destroys it
  u32 offset;
  int arrivals, missing;
  i64 bytes_due;
  u32 phase, time;
  Stamp initialised;
  u32 published;            // the sync_cluster, counted from 1, after which other blocks may use it
  Clock gathered, released; // so far, and when the last phase ended
  std::list<Box> loads;
  std::vector<Sent> sent;
};

struct Written {
  char *to;
  char data[16];
  int added_as; // a map's data type, or -1
};

// The data types that a tensor_add is modelled for.
enum { MAP_U32 = 2, MAP_F16 = 6, MAP_F32 = 7, MAP_BF16 = 9 };

template <class T, class Add> void add_each(const Written &piece, Add add) {
  T sums[sizeof piece.data / sizeof(T)], terms[std::size(sums)];
  memcpy(sums, piece.to, sizeof sums), memcpy(terms, piece.data, sizeof terms);
  std::transform(sums, std::end(sums), terms, sums, add);
  memcpy(piece.to, sums, sizeof sums);
}

void land(const Written &piece) {
  auto add_narrow = [](auto x, auto y) { return narrow(widen(x) + widen(y), As<decltype(x)>()); };
  switch (piece.added_as) {
  case MAP_U32: return add_each<u32>(piece, [](u32 x, u32 y) { return x + y; });
  case MAP_F16: return add_each<f16>(piece, add_narrow);
  case MAP_BF16: return add_each<bf16>(piece, add_narrow);
  case MAP_F32: return add_each<f32>(piece, [](f32 x, f32 y) { return flush(flush(x) + flush(y)); });
  default: memcpy(piece.to, piece.data, sizeof piece.data);
  }
}

Groups<Copy> copies[ALL_THREADS];
Groups<Box> stores[ALL_THREADS];
std::vector<Barrier> barriers;
// No instruction of the prelude waits for a tensor store to reach the array, so it does when the block ends.
std::vector<Written> written[MAX_CLUSTER];
// By block, the last arrival on its barriers from each warp of the other blocks.
std::map<int, Stamp> visits[MAX_CLUSTER];

// Visits each 16 bytes of the box: where they are in shared memory and in the array, and how many lie inside it.
template <class Visit> void each_piece(const Box &box, Visit visit) {
  const Map &map = box.map;
  i64 element = map.strides[0], row_bytes = map.box[0] * element, rows = 1;
  for (int axis = 1; axis < map.rank; axis++) rows *= map.box[axis];
  for (i64 row = 0; row < rows; row++) {
    uintptr_t start = (uintptr_t)map.base;
    bool inside = true;
    for (i64 axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      u64 index = box.first[axis] + rest % map.box[axis];
      inside &= index < map.extents[axis], start += index * map.strides[axis];
    }
    for (i64 at = 0; at < row_bytes; at += 16) {
      i64 along = box.first[0] * element + at, left = map.extents[0] * element - along;
      visit(swizzle(box.offset + row * row_bytes + at, std::max<u32>(map.swizzle_bytes, 16)), (char *)(start + along),
            inside && along >= 0 ? (int)std::clamp<i64>(left, 0, 16) : 0);
    }
  }
}

// Its offset is still one within a block.
Box checked_box(const char *what, int rank, u32 offset, const TensorMap &map, const i32 *coordinates) {
  Box box = {{}, {}, offset, here()};
  memcpy(&box.map, &map, sizeof(Map));
  std::copy_n(coordinates, rank, box.first);
  if (box.map.magic != Map::MAGIC) fault(ILLEGAL_INSTRUCTION, "%s is given what is no tensor map", what);
  if (box.map.rank != rank) fault(ILLEGAL_INSTRUCTION, "%s of rank %d has a map of rank %d", what, rank, box.map.rank);
  check_shared(what, (i32)offset, 16, 128);
  if (box.first[0] * (i64)box.map.strides[0] % 16)
    fault(ILLEGAL_INSTRUCTION, "%s starts at element %d of a row, which is no multiple of 16 bytes", what,
          box.first[0]);
  each_piece(box, [&](u32 piece, char *global, int bytes) {
    check_shared(what, (i32)piece, 16, 16);
    if (bytes) check_global(what, global, bytes, 16, !strcmp(what, "tensor_store"));
  });
  return box;
}

Barrier *find_barrier(u32 offset) {
  for (Barrier &barrier : barriers)
    if (barrier.offset == offset) return &barrier;
  return nullptr;
}

// The barrier at an offset within the block of this rank.
Barrier &checked_barrier(const char *what, u32 offset, u32 rank) {
  if (rank >= (u32)launch.cluster)
    fault(ILLEGAL_INSTRUCTION, "%s reaches for rank %u in a cluster of %d blocks", what, rank, launch.cluster);
  u32 block = launch.first_block + rank;
  if (has_exited(rank)) fault(LAUNCH_FAILED, "%s reaches into block %u, which has exited", what, block);
  Barrier *barrier = offset < SHARED_STRIDE ? find_barrier(rank * SHARED_STRIDE + offset) : nullptr;
  if ((int)rank != running_rank && (!barrier || barrier->published > self->cluster_syncs))
    fault(LAUNCH_FAILED,
          "%s uses shared offset %u of block %u before a barrier_init of it, a fence_barrier_init and a sync_cluster",
          what, offset, block);
  if (!barrier) fault(LAUNCH_FAILED, "%s uses shared offset %u before any barrier_init of it", what, offset);
  if (memcmp(shared + barrier->offset, &Barrier::MAGIC, 8) != 0)
    fault(LAUNCH_FAILED, "%s uses the barrier at shared offset %u, which has been overwritten", what, offset);
  if ((int)rank == running_rank) check_order(what, offset, stamp(*self, here()), "barrier_init", barrier->initialised);
  return *barrier;
}

void start_load(const char *what, Box box, u32 barrier, u32 rank) {
  std::list<Box> &loads = checked_barrier(what, barrier, rank).loads;
  box.offset += rank * SHARED_STRIDE;
  each_piece(box, [&](u32 offset, char *, int) { begin_async_write(what, offset, stamp(*self, box.site)); });
  loads.push_back(box);
}

int index_of(const Barrier &barrier) { return &barrier - barriers.data(); }

void end_phase_if_complete(Barrier &barrier) {
  if (barrier.missing || barrier.bytes_due) return;
  barrier.phase++, barrier.missing = barrier.arrivals;
  barrier.gathered.of[Clock::of_barrier(index_of(barrier))] = ++barrier.time;
  barrier.released = barrier.gathered;
  Thread *block = threads + barrier.offset / SHARED_STRIDE * MAX_THREADS;
  for (int id = 0; id < launch.threads; id++)
    if (block[id].waits_on == (int)barrier.offset) wake(block[id]);
}

void land_sent(Barrier &barrier) {
  for (const Sent &piece : barrier.sent) {
    memcpy(shared + piece.to, piece.words, 16);
    end_async_write(piece.to, {barrier.time, piece.site, ALL_THREADS + index_of(barrier)});
    barrier.bytes_due -= 16;
  }
  barrier.sent.clear();
  end_phase_if_complete(barrier);
}

void arrive(const char *what, u32 offset, u32 bytes, u32 rank) {
  Barrier &barrier = checked_barrier(what, offset, rank);
  if (!barrier.missing)
    fault(LAUNCH_FAILED, "%s is one arrival too many for %s", what, describe_barrier(barrier.offset).c_str());
  if ((barrier.bytes_due += bytes) >= 1 << 20)
    fault(ILLEGAL_INSTRUCTION, "a barrier cannot expect %lld bytes", barrier.bytes_due);
  barrier.missing--;
  if ((int)rank != running_rank) visits[rank][self->id / 32] = stamp(*self, here());
  warp_of(*self).release(barrier.gathered);
  end_phase_if_complete(barrier);
}

} // namespace

void copies_begin_cluster() {
  for (int rank = 0; rank < launch.cluster; rank++) {
    for (int id = rank * MAX_THREADS, end = id + launch.threads; id < end; id++) copies[id].clear(), stores[id].clear();
    written[rank].clear(), visits[rank].clear();
  }
  barriers.clear();
  barriers.reserve(launch.cluster * MAX_BARRIERS); // threads keep references across a wait
}

void copies_end_block(int rank) {
  for (const Barrier &barrier : barriers)
    if ((int)(barrier.offset / SHARED_STRIDE) == rank && !barrier.loads.empty())
      fault(LAUNCH_FAILED, "the block ends with no wait for a tensor_load\n%s",
            describe(barrier.loads.front().site).c_str());
  for (const Barrier &barrier : barriers)
    if ((int)(barrier.offset / SHARED_STRIDE) == rank && !barrier.sent.empty())
      fault(LAUNCH_FAILED, "the block ends with no wait for a send_words\n%s", describe(barrier.sent[0].site).c_str());
  for (int id = 0; id < launch.threads; id++)
    if (const auto &boxes = stores[rank * MAX_THREADS + id].items; !boxes.empty())
      fault(LAUNCH_FAILED, "the block ends before a tensor_store of thread %d has read its shared memory\n%s", id,
            describe(boxes.front().site).c_str());
  // An arrival that no warp has waited for could have come after the exit.
  const Warp *first = warps + rank * MAX_WARPS;
  for (const auto &visit : visits[rank])
    if (std::none_of(first, first + warp_count(), [&](const Warp &warp) { return ordered(visit.second, warp.known); }))
      fault(LAUNCH_FAILED, "the block ends with no wait for the barrier_arrive_in of %s\n%s",
            describe_thread(visit.second.who).c_str(), describe(visit.second.site).c_str());
  for (const Written &piece : written[rank]) land(piece);
}

bool land_awaited_load() {
  for (int count = launch.cluster * launch.threads, first = random_below(count), i = first; i < first + count; i++) {
    int offset = threads[i % count / launch.threads * MAX_THREADS + i % launch.threads].waits_on;
    Barrier *barrier = offset < 0 ? nullptr : find_barrier(offset);
    if (barrier && !barrier->sent.empty()) return land_sent(*barrier), true;
    if (!barrier || barrier->loads.empty()) continue;
    auto load = std::next(barrier->loads.begin(), random_below(barrier->loads.size()));
    Stamp now = {barrier->time, load->site, ALL_THREADS + index_of(*barrier)};
    each_piece(*load, [&](u32 to, const char *from, int bytes) {
      memset(shared + to, 0, 16);
      if (bytes) memcpy(shared + to, from, bytes);
      end_async_write(to, now);
      barrier->bytes_due -= 16;
    });
    barrier->loads.erase(load);
    end_phase_if_complete(*barrier);
    return true;
  }
  return false;
}

std::string describe_barrier(u32 offset) {
  const Barrier &barrier = *find_barrier(offset);
  return format("the barrier at shared offset %u, whose phase %u lacks %d of %d arrivals and %lld bytes",
                offset % SHARED_STRIDE, barrier.phase, barrier.missing, barrier.arrivals, barrier.bytes_due);
}

Result encode_tensor_map(void *out, int data_type, u32 rank, void *address, const uint64_t *extents,
                         const uint64_t *strides, const u32 *box, const u32 *element_strides, int interleave,
                         int swizzle, int l2_promotion, int fill) {
#define REQUIRE(rule, value) \
  if (!(rule)) return refuse(INVALID_VALUE, "cuTensorMapEncodeTiled needs %s, and has %llu", #rule, (u64)(value))
  constexpr u64 ELEMENT_BYTES[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  REQUIRE((uintptr_t)out % 128 == 0, out);
  REQUIRE((u32)data_type < std::size(ELEMENT_BYTES), data_type);
  REQUIRE(rank >= 1 && rank <= 5, rank);
  REQUIRE(address && (uintptr_t)address % 16 == 0, address);
  REQUIRE(swizzle >= 0 && swizzle <= 3, swizzle);
  REQUIRE(l2_promotion >= 0 && l2_promotion <= 3, l2_promotion);
  Map map = {Map::MAGIC, (char *)address, {}, {ELEMENT_BYTES[data_type]}, {}, (u16)rank, 0, (u16)data_type};
  map.swizzle_bytes = swizzle ? 16 << swizzle : 0;
  bool modelled = !interleave && !fill;
  for (u32 axis = 0; axis < rank; axis++) {
    REQUIRE(extents[axis] >= 1 && extents[axis] <= 1ull << 32, extents[axis]);
    REQUIRE(box[axis] >= 1 && box[axis] <= 256, box[axis]);
    REQUIRE(element_strides[axis] >= 1 && element_strides[axis] <= 8, element_strides[axis]);
    map.extents[axis] = extents[axis], map.box[axis] = box[axis], modelled &= element_strides[axis] == 1;
    if (axis == 0) continue;
    u64 stride = map.strides[axis] = strides[axis - 1];
    REQUIRE(stride % 16 == 0 && stride < 1ull << 40, stride);
  }
  u64 inner_box_bytes = box[0] * map.strides[0];
  REQUIRE(inner_box_bytes % 16 == 0, inner_box_bytes);
  REQUIRE(!swizzle || inner_box_bytes <= map.swizzle_bytes, inner_box_bytes);
#undef REQUIRE
  if (!modelled || inner_box_bytes < map.swizzle_bytes)
    return refuse(NOT_SUPPORTED, "cuTensorMapEncodeTiled: interleaving, NaN fill, element strides and rows that are "
                                 "shorter than the swizzle are not modelled");
  memset(out, 0, sizeof(TensorMap));
  memcpy(out, &map, sizeof map);
  return SUCCESS;
}

void copy_wait(int pending) {
  copies[self->id].wait(pending, [](const Copy &copy) {
    memset(shared + copy.to, 0, 16);
    if (copy.bytes) memcpy(shared + copy.to, copy.from, copy.bytes);
    end_async_write(copy.to, stamp(*self, copy.site));
  });
}

void tensor_load(int rank, u32 to, const TensorMap &map, const i32 *coordinates, u32 barrier) {
  Box box = checked_box("tensor_load", rank, to, map, coordinates);
  start_load("tensor_load", box, barrier, running_rank);
}

void tensor_multicast(int rank, u32 to, const TensorMap &map, const i32 *coordinates, u32 barrier, u32 blocks) {
  Box box = checked_box("tensor_multicast", rank, to, map, coordinates);
  if (!blocks) fault(ILLEGAL_INSTRUCTION, "tensor_multicast to no block");
  for (; blocks; blocks &= blocks - 1) start_load("tensor_multicast", box, barrier, __builtin_ctz(blocks));
}

void tensor_store(int rank, u32 from, const TensorMap &map, const i32 *coordinates, bool adds) {
  Box box = checked_box("tensor_store", rank, from, map, coordinates);
  int type = box.map.data_type;
  if ((box.adds = adds) && type != MAP_U32 && type != MAP_F16 && type != MAP_F32 && type != MAP_BF16)
    fault(ILLEGAL_INSTRUCTION, "tensor_add is not modelled for the data type %d", type);
  if (i32 least = *std::min_element(coordinates, coordinates + rank); least < 0)
    fault(ILLEGAL_INSTRUCTION, "tensor_store starts at the negative coordinate %d", least);
  box.offset += running_rank * SHARED_STRIDE;
  each_piece(box, [&](u32 offset, char *, int) { begin_async_read("tensor_store", offset, stamp(*self, box.site)); });
  stores[self->id].add(box);
}

void tensor_store_wait(int pending) {
  stores[self->id].wait(pending, [](const Box &box) {
    each_piece(box, [&](u32 from, char *to, int bytes) {
      // An H100 writes the whole of a row's last 16 bytes, even past the extent.
      if (bytes)
        memcpy(written[running_rank].emplace_back(Written{to, {}, box.adds ? box.map.data_type : -1}).data,
               shared + from, 16);
      end_async_read(from, stamp(*self, box.site));
    });
  });
}

} // namespace standin

using namespace standin;

void copy_async(u32 to, const void *from, i32 bytes) {
  if (bytes < 0 || bytes > 16) fault(ILLEGAL_INSTRUCTION, "copy_async of %d bytes", bytes);
  if (bytes) check_global("copy_async", from, bytes, 16, false);
  Site site = here();
  to = check_shared("copy_async", (i32)to, 16, 16);
  begin_async_write("copy_async", to, stamp(*self, site));
  copies[self->id].add({to, from, bytes, site});
}
void copy_commit() { copies[self->id].commit(); }
void tensor_store_commit() { stores[self->id].commit(); }

void barrier_init(u32 offset, u32 arrivals) {
  offset = check_shared("barrier_init", (i32)offset, 8, 8);
  if (arrivals < 1 || arrivals >= 1 << 20) fault(ILLEGAL_INSTRUCTION, "barrier_init for %u arrivals", arrivals);
  Barrier *barrier = find_barrier(offset);
  if (!barrier) {
    if ((int)barriers.size() == launch.cluster * MAX_BARRIERS)
      fault(LAUNCH_FAILED, "the stand-in models only %d barriers a block", MAX_BARRIERS);
    barrier = &barriers.emplace_back();
    barrier->offset = offset, barrier->time = 1;
  }
  if (!barrier->loads.empty())
    fault(LAUNCH_FAILED, "barrier_init of a barrier that a tensor_load has yet to report to");
  barrier->arrivals = barrier->missing = arrivals, barrier->bytes_due = barrier->phase = 0;
  barrier->initialised = stamp(*self, here()), barrier->published = ~0u;
  barrier->gathered.reset(), barrier->released.reset();
  plain_write(offset, 8, barrier->initialised);
  memcpy(shared + offset, &Barrier::MAGIC, 8);
}

void fence_barrier_init() {
  for (Barrier &barrier : barriers)
    if (barrier.initialised.who == self->id) barrier.published = std::min(barrier.published, self->cluster_syncs + 1);
}

void barrier_arrive(u32 offset) { arrive("barrier_arrive", offset, 0, running_rank); }
void barrier_arrive_in(u32 offset, u32 rank) { arrive("barrier_arrive_in", offset, 0, rank); }
void send_words(u32 to, const u32 (&x)[4], u32 offset, u32 rank) {
  Barrier &barrier = checked_barrier("send_words", offset, rank);
  to = check_shared("send_words", (i32)to, 16, 16) % SHARED_STRIDE + rank * SHARED_STRIDE;
  barrier.sent.push_back({to, {x[0], x[1], x[2], x[3]}, here()});
  begin_async_write("send_words", to, stamp(*self, barrier.sent.back().site));
}
void barrier_arrive_after_copies(u32 offset) {
  copy_commit(), copy_wait(0);
  barrier_arrive(offset);
}
void barrier_arrive_expecting(u32 offset, u32 bytes) {
  arrive("barrier_arrive_expecting", offset, bytes, running_rank);
}

// A thread that sleeps through two phases waits again, as it may on the device.
void barrier_wait(u32 offset, u32 parity) {
  Barrier &barrier = checked_barrier("barrier_wait", offset, running_rank);
  if (parity > 1) fault(ILLEGAL_INSTRUCTION, "barrier_wait for the parity %u", parity);
  while (barrier.phase % 2 == parity) suspend("barrier_wait", barrier.offset);
  warp_of(*self).known.merge(barrier.released);
}
