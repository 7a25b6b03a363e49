// Runs a list of steps. Jumps, loops and arithmetic on scalars are done here, each for the price of one indirect jump.
#include "cpu/elements.h"
#include "cpu/program.h"

int scalar_code(const ElementEntry *entry) {
  static const ElementEntry scalars[] = {
#define X(op, From, To, expression) {(Op)OP_##op, DTYPE_##From, DTYPE_##To, NULL, false},
      ELEMENTS(X)
#undef X
  };
  for (int i = 0; i < COUNT_OF(scalars); i++)
    if (scalars[i].op == entry->op && scalars[i].from == entry->from && scalars[i].to == entry->to)
      return FIRST_SCALAR + i;
  return CODE_CALL;
}

#define OUT (frame + at->step.out)
#define IN(i) (frame + at->step.in[i])
#define GO(distance) goto *labels[(at += (distance))->code]

bool run_steps(const Steps *steps, Thread *thread) {
#define X(op, From, To, expression) &&op##_##From##_##To,
#define SIZES(name) &&name##_1, &&name##_2, &&name##_4, &&name##_8
  static const void *const labels[] = {&&end,     &&call,      &&jump,      &&jump_unless, &&enter,    &&repeat,
                                       &&address, SIZES(move), SIZES(read), SIZES(write),  ELEMENTS(X)};
#undef X
  char *frame = thread->frame;
  const Instruction *at = steps->list.items;
  GO(0);
end:
  return true;
call:
  if (!at->step.run(&at->step, thread)) return false;
  GO(1);
jump_unless:
  if (*IN(0)) GO(1);
jump:
  GO(at->distance);
enter:
  *(I64 *)OUT = 0;
  if (*(I64 *)IN(0) > 0) GO(1);
  GO(at->distance);
repeat:
  if (!thread_spend(thread, (I64)at->step.in[2])) return false;
  if (*IN(1) && ++*(I64 *)OUT < *(I64 *)IN(0)) GO(at->distance);
  GO(1);
#define ADDRESS (*(U64 *)IN(0) + *(U64 *)IN(1) * *(U64 *)IN(2))
address:
  *(U64 *)OUT = ADDRESS;
  GO(1);
#define MOVE(bytes) \
  move_##bytes : memmove(OUT, IN(0), bytes); \
  GO(1); \
  read_##bytes : memmove(OUT, frame[at->valid] ? (char *)(uintptr_t)ADDRESS : frame + at->other, bytes); \
  GO(1); \
  write_##bytes : if (frame[at->valid] & frame[at->other]) memcpy((char *)(uintptr_t)ADDRESS, OUT, bytes); \
  GO(1);
  MOVE(1)
  MOVE(2)
  MOVE(4)
  MOVE(8)
  // A step that gives a condition may also jump on it. A select of bools is one of bytes.
#define X(op, From, To, expression) \
  op##_##From##_##To : APPLY_ELEMENT(From, To, expression, OUT, IN(0), IN(1), IN(2), 0); \
  if (sizeof(To) == 1 && at->distance && !*OUT) GO(at->distance); \
  GO(1);
  ELEMENTS(X)
#undef X
}
