// Arrays as DLPack 1.x has them. The structures are declared here, so that the build needs no header of DLPack's.
#include "module/dlpack.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "cuda/cuda.h"
#include "runtime/streams.h"

enum { DL_CPU = 1, DL_CUDA = 2, DL_CUDA_HOST = 3, DL_CUDA_MANAGED = 13, DL_READ_ONLY = 1 };
enum {
  DL_INT = 0,
  DL_UINT = 1,
  DL_FLOAT = 2,
  DL_BFLOAT = 4,
  DL_COMPLEX = 5,
  DL_BOOL = 6,
  DL_E4M3FN = 10,
  DL_E5M2 = 12
};

typedef struct DLManagedTensorVersioned {
  uint32_t major, minor;
  void *manager_ctx;
  void (*deleter)(struct DLManagedTensorVersioned *self);
  uint64_t flags;
  void *data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} Tensor;

static uint8_t code_of(DType dtype) {
  switch (dtype) {
  case DTYPE_BOOL: return DL_BOOL;
  case DTYPE_BF16: return DL_BFLOAT;
  case DTYPE_C64:
  case DTYPE_C128: return DL_COMPLEX;
  case DTYPE_F8E4M3: return DL_E4M3FN;
  case DTYPE_F8E5M2: return DL_E5M2;
  default: return dtype_is_float(dtype) ? DL_FLOAT : *dtype_name(dtype) == 'u' ? DL_UINT : DL_INT;
  }
}

// ---- In

gputile_array dlpack_describe(lua_State *L, const Tensor *tensor) {
  if (!tensor) fail(L, "the tensor is NULL");
  if (tensor->major != 1) fail(L, "the tensor is of DLPack %u, and gputile reads DLPack 1", tensor->major);
  DType dtype = 0;
  while (dtype < DTYPE_COUNT && (code_of(dtype) != tensor->code || 8 * dtype_bytes(dtype) != tensor->bits)) dtype++;
  if (dtype == DTYPE_COUNT || tensor->lanes != 1)
    fail(L, "no dtype is DLPack's type code %d with %d bits and %d lanes", tensor->code, tensor->bits, tensor->lanes);
  int type = tensor->device_type;
  bool on_cuda = type == DL_CUDA || type == DL_CUDA_MANAGED;
  if (!on_cuda && type != DL_CPU && type != DL_CUDA_HOST)
    fail(L, "DLPack's device type %d is neither the CPU nor CUDA", type);
  return (gputile_array){.data = tensor->data ? (char *)tensor->data + tensor->byte_offset : NULL,
                         .device = on_cuda ? lua_pushfstring(L, "cuda:%d", tensor->device_id) : "cpu",
                         .dtype = dtype_name(dtype),
                         .shape = tensor->shape,
                         .strides = tensor->strides,
                         .ndim = tensor->ndim,
                         .flags = tensor->flags & DL_READ_ONLY ? GPUTILE_READ_ONLY : 0};
}

void dlpack_delete(void *tensor) {
  if (((Tensor *)tensor)->deleter) ((Tensor *)tensor)->deleter(tensor);
}

// ---- Out

// A consumer may call the deleter on any thread, and after the state has closed. So the deleter only lets go of this
// record, and the state lets go of the buffer when it next looks.
typedef struct Loan {
  Tensor tensor;
  atomic_int holders; // the consumer and the state
  Buffer *buffer;
  Strided view;
  struct Loan *next;
} Loan;

static void let_go(Tensor *tensor) {
  Loan *loan = tensor->manager_ctx;
  if (atomic_fetch_sub(&loan->holders, 1) == 1) free(loan);
}

Tensor *dlpack_lend(lua_State *L, const Array *array) {
  Module *module = module_of(L);
  const Device *device = (*array->buffer)->device;
  if (!device->is_host && !device_is_cuda(device))
    fail(L, "the array is on %s, and DLPack tensors are on the CPU or a CUDA device", device->id);
  dlpack_reclaim(module, false);
  Loan *loan = malloc(sizeof *loan);
  if (!loan) fail(L, "not enough memory");
  *loan = (Loan){.holders = 2, .buffer = buffer_hold(*array->buffer), .view = array->view, .next = module->loans};
  module->loans = loan;
  Strided *view = &loan->view;
  loan->tensor = (Tensor){.major = 1,
                          .minor = 1,
                          .manager_ctx = loan,
                          .deleter = let_go,
                          .flags = view->read_only ? DL_READ_ONLY : 0,
                          .data = view->data,
                          .device_type = device_is_cuda(device) ? DL_CUDA : DL_CPU,
                          .device_id = device->ordinal,
                          .ndim = view->rank,
                          .code = code_of(view->dtype),
                          .bits = (uint8_t)(8 * dtype_bytes(view->dtype)),
                          .lanes = 1,
                          .shape = view->shape,
                          .strides = view->strides};
  return &loan->tensor;
}

void dlpack_reclaim(Module *module, bool all) {
  for (Loan **link = &module->loans, *loan; (loan = *link);) {
    if (!all && atomic_load(&loan->holders) > 1) {
      link = &loan->next;
      continue;
    }
    *link = loan->next;
    streams_join(loan->buffer->device, &module->runtime.unheard); // after what the consumer queued
    buffer_drop(loan->buffer);
    let_go(&loan->tensor);
  }
}
