// Texture objects over pitched memory, with the one way of sampling that gputile asks for.
#include <cmath>
#include <map>

#include "machine.h"

namespace standin {
namespace {

enum { PITCH2D = 3, CLAMP = 1, LINEAR = 1 };
enum { UNSIGNED_INT8 = 0x01, UNSIGNED_INT16 = 0x02, HALF = 0x10, FLOAT = 0x20 };

struct Texture {
  int type;
  const char *data;
  int format;
  u32 channels;
  size_t width, height, pitch;

  size_t bytes() const { return format == FLOAT ? 4 : format == UNSIGNED_INT8 ? 1 : 2; }
  f32 element(i64 row, i64 column) const {
    const char *at =
        data + std::clamp<i64>(row, 0, height - 1) * pitch + std::clamp<i64>(column, 0, width - 1) * bytes();
    check_global("a texture's read", at, bytes(), bytes(), false);
    if (format == UNSIGNED_INT8) return *(const u8 *)at / 255.f;
    if (format == UNSIGNED_INT16) return *(const u16 *)at / 65535.f;
    return format == HALF ? widen(*(const f16 *)at) : *(const f32 *)at;
  }
};

std::map<u64, Texture> textures;

} // namespace

Result create_texture(u64 *handle, const void *memory, const int *sampling) {
#define REQUIRE(rule) \
  if (!(rule)) return refuse(INVALID_VALUE, "cuTexObjectCreate needs %s", #rule)
  const Texture &texture = *(const Texture *)memory;
  REQUIRE(texture.type == PITCH2D && texture.channels == 1);
  REQUIRE(sampling[0] == CLAMP && sampling[1] == CLAMP && sampling[3] == LINEAR && !sampling[4]);
  REQUIRE((uintptr_t)texture.data % 512 == 0 && texture.pitch % 32 == 0 && texture.pitch <= 2097120);
  REQUIRE(texture.width >= 1 && texture.width <= 131072 && texture.width * texture.bytes() <= texture.pitch);
  REQUIRE(texture.height >= 1 && texture.height <= 65000);
  static u64 last;
  textures[ *handle = ++last] = texture;
  return SUCCESS;
}

Result destroy_texture(u64 handle) {
  return textures.erase(handle) ? SUCCESS : refuse(INVALID_VALUE, "cuTexObjectDestroy needs a live texture");
}

} // namespace standin

// Coordinates keep 8 bits of their fraction, and an element with no weight is not read.
f32 filter(u64 handle, f32 y, f32 x) {
  auto found = standin::textures.find(handle);
  if (found == standin::textures.end()) standin::fault(standin::ILLEGAL_ADDRESS, "a texture has been destroyed");
  auto fixed = [](f32 place) { return place != place ? 0 : llrint(256 * std::clamp(place - 0.5, -1e6, 1e6)); };
  i64 row = fixed(y), column = fixed(x);
  f32 sum = 0;
  for (int down = 0; down < 2; down++) {
    for (int right = 0; right < 2; right++) {
      i64 weight = (down ? row & 255 : 256 - (row & 255)) * (right ? column & 255 : 256 - (column & 255));
      if (weight) sum += weight / 65536.f * found->second.element((row >> 8) + down, (column >> 8) + right);
    }
  }
  return sum;
}
