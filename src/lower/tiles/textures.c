// Hands the samples that ask for it to the texture unit, where the array suits it. The texture is all of the array,
// with its planes one below another, so the bounds and padding of the view are applied around the fetch.
#include "lower/passes.h"

#include "opt/opt.h"

static Node *as_f32(Builder *b, Node *x) { return ir_astype(b, x, DTYPE_F32); }

static const char *texture_obstacle(const Lowering *l, const Node *sample) {
  const Node *view = access_view(sample);
  int array = view->at.index, rank = l->kernel->arrays.items[array].rank;
  if (!l->target.textures) return "gputile uses textures only with CUDA";
  if (!l->facts.arrays[array].texturable)
    return "a texture is a whole array of u8, u16, f16 or f32 that starts on a multiple of 512 bytes, "
           "with rows a multiple of 32 bytes apart, and at most 65,000 elements each way";
  if (!is_read_only(l, array)) return "the kernel may write the array; write to another";
  for (int axis = 0; axis < 2; axis++)
    if (view->at.axes[axis] != rank - 2 + axis || !ir_is_integer(view_step(view, axis), 1))
      return "the view is not the array's last two axes in steps of 1";
  if (sample->at.pad_mode != PAD_VALUE && sample->at.pad_mode != PAD_CLAMP)
    return "it wraps or mirrors; pad with a number or \"clamp\"";
  return NULL;
}

// The texture's rows or columns that come before the view's first.
static Node *texture_origin(Builder *b, const Node *view, int axis) {
  int last = (int)view->at.axes[axis];
  Node *origin = view_origin(view, axis ? last : 0);
  for (int along = 1; !axis && along <= last; along++) {
    origin = ir_binary(b, OP_MUL, origin, ir_leaf(b, OP_EXTENT, view->at.index, along));
    origin = ir_binary(b, OP_ADD, origin, view_origin(view, along));
  }
  return origin;
}

// A pad that is infinite or NaN must not reach samples in which it has no share.
static Node *mix_with_pad(Builder *b, Node *value, Node *share, Node *pad) {
  Node *pads_share = ir_binary(b, OP_SUB, ir_integer(b, 1), share);
  Node *mixed = ir_fma(b, value, share, ir_binary(b, OP_MUL, pad, pads_share));
  return ir_select(b, with(b, OP_EQ, share, 1), value, ir_select(b, with(b, OP_EQ, share, 0), pad, mixed));
}

static Node *sample_by_texture(Builder *b, const Node *sample) {
  const Node *view = access_view(sample);
  Node *places[2], *exists = view_valid(view), *share = ir_integer(b, 1);
  for (int axis = 0; axis < 2; axis++) {
    Node *given = access_coordinates(sample)[axis], *extent = as_f32(b, view_extent(view, axis));
    Node *corner = ir_binary(b, OP_SUB, as_f32(b, texture_origin(b, view, axis)), ir_float(b, 0.5));
    Node *nearest = ir_binary(b, OP_MIN, with(b, OP_MAX, given, 1), extent);
    places[axis] = ir_broadcast(b, ir_binary(b, OP_ADD, nearest, corner), &sample->type.shape);
    exists = ir_binary(b, OP_AND, exists, with(b, OP_NE, view_extent(view, axis), 0));
    Node *beyond = ir_unary(b, OP_ABS, ir_binary(b, OP_SUB, given, nearest));
    share = ir_binary(b, OP_MUL, share, with(b, OP_MAX, ir_binary(b, OP_SUB, ir_integer(b, 1), beyond), 0));
  }
  Type type = {.dtype = DTYPE_F32, .shape = sample->type.shape};
  Node *value = ir_node(b, OP_FILTER, type, &(Attributes){.index = view->at.index}, 2, places),
       *pad = as_f32(b, sample->operands[TEXTURE_PAD]);
  DType dtype = view->type.dtype; // integers come as fractions of their greatest
  if (dtype_is_integer(dtype)) value = with(b, OP_MUL, value, (1 << 8 * dtype_bytes(dtype)) - 1);
  if (sample->at.pad_mode == PAD_VALUE) value = mix_with_pad(b, value, share, pad);
  value = ir_select(b, exists, value, pad);
  // A coordinate that is not finite gives NaN, where the unit would take it for 0.
  for (int axis = 0; axis < 2; axis++) value = ir_fma(b, access_coordinates(sample)[axis], ir_float(b, 0), value);
  return ir_astype(b, value, sample->type.dtype);
}

static void choose_sampler(Node *node, void *context) {
  Lowering *l = context;
  if (node->op != OP_TEXTURE) return;
  Builder b = ir_before(l->kernel, node);
  const char *obstacle = texture_obstacle(l, node);
  remark_on_sample(l, node, obstacle);
  ir_replace(node, obstacle ? node->operands[TEXTURE_EXACT] : sample_by_texture(&b, node));
}

void use_textures(Lowering *l) {
  bool asked = false;
  for (int array = 0; array < l->kernel->arrays.count; array++) asked |= l->kernel->arrays.items[array].textured;
  if (!asked) return;
  ir_walk(l->kernel->body, choose_sampler, l);
  opt_dce(l->kernel);
}
