/* The declarations of gputile.h as it was first released. Programs built with them must go on working: never edit them.
 */
#ifndef GPUTILE_H
#define GPUTILE_H

#include <stdint.h>

#define GPUTILE_VERSION "0.1.0"

#ifdef __GNUC__
#define GPUTILE_API __attribute__((visibility("default")))
#else
#define GPUTILE_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

struct lua_State;
struct DLManagedTensorVersioned;
GPUTILE_API int luaopen_gpu(struct lua_State *L);
GPUTILE_API struct lua_State *gputile_open(void);
GPUTILE_API void gputile_close(struct lua_State *L);
GPUTILE_API int gputile_run(struct lua_State *L, const char *source, const char *name);
GPUTILE_API int gputile_sync(struct lua_State *L);
GPUTILE_API const char *gputile_error(struct lua_State *L);

typedef struct gputile_array {
  void *data;
  const char *device;
  const char *dtype;
  const int64_t *shape;
  const int64_t *strides;
  int32_t ndim;
  uint32_t flags;
} gputile_array;

#define GPUTILE_READ_ONLY 1u
GPUTILE_API int gputile_wrap(struct lua_State *L, const char *name, const gputile_array *array,
                             void (*release)(void *context), void *context);
GPUTILE_API int gputile_describe(struct lua_State *L, const char *name, gputile_array *array);
GPUTILE_API int gputile_from_dlpack(struct lua_State *L, const char *name, struct DLManagedTensorVersioned *tensor);
GPUTILE_API int gputile_to_dlpack(struct lua_State *L, const char *name, struct DLManagedTensorVersioned **tensor);
GPUTILE_API int gputile_set_stream(struct lua_State *L, const char *device, void *stream);

#ifdef __cplusplus
}
#endif

#endif
