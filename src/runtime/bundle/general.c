// Which facts are more general than others. Code that was told less of a launch is right for it too.
#include <string.h>

#include "runtime/bundle/bundle.h"

// ---- What a kernel would lose

typedef struct Survey {
  int grid_rank; // the axes whose block ids it reads
  bool multiplies;
  uint8_t sides[MAX_ARRAYS]; // the most that are longer than 1, in a tile of that array
} Survey;

static void survey_values(Survey *survey, Node *const *values, int count) {
  for (int i = 0; i < count; i++)
    if (values[i]->op == OP_BID && values[i]->at.axis >= survey->grid_rank) survey->grid_rank = values[i]->at.axis + 1;
}

static void survey_tile(uint8_t *most, const Node *tile) {
  uint8_t sides = 0;
  for (int axis = 0; tile->op != OP_VIEW && axis < tile->type.shape.rank; axis++)
    sides += tile->type.shape.sides[axis] > 1;
  if (*most < sides) *most = sides;
}

static void survey_node(Node *node, void *context) {
  Survey *survey = context;
  survey->multiplies |= node->op == OP_MMA;
  survey_values(survey, node->operands, node->operand_count);
  for (int i = 0; i < 2 && node->regions[i]; i++)
    survey_values(survey, node->regions[i]->yields.items, node->regions[i]->yields.count);
  if (!node->operand_count || node->operands[0]->op != OP_VIEW) return;
  uint8_t *sides = &survey->sides[access_array(node)];
  survey_tile(sides, node);
  for (int i = 0; i < node->operand_count; i++) survey_tile(sides, node->operands[i]);
}

static Survey survey_of(const Kernel *kernel) {
  Survey survey = {0};
  ir_walk(kernel->body, survey_node, &survey);
  return survey;
}

// Whether the array's alignment decides much of the kernel's speed. Beside products, only that of matrices does.
static bool needs_alignment(const Survey *survey, int array) { return survey->sides[array] > survey->multiplies; }

static void forget_alignment(ArrayFacts *array) { *array = (ArrayFacts){.unit_axis = array->unit_axis}; }

// ---- Recording

void facts_to_record(const Kernel *kernel, const Facts *launch, Facts *usual, Facts *general) {
  Survey survey = survey_of(kernel);
  memcpy(usual, launch, facts_bytes(kernel));
  memcpy(general, launch, facts_bytes(kernel));
  if (general->grid_rank < survey.grid_rank) general->grid_rank = (uint8_t)survey.grid_rank;
  for (int axis = 0; axis < CLUSTER_RANK; axis++) general->cluster[axis] = 1;
  for (int i = 0; i < kernel->arrays.count; i++) {
    if (!survey.sides[i] && !launch->arrays[i].texturable) forget_alignment(&usual->arrays[i]);
    // Without aligned matrices, products would be several times as slow, and slow to compile.
    if (!survey.multiplies || !needs_alignment(&survey, i)) forget_alignment(&general->arrays[i]);
  }
}

// ---- Serving

static uint8_t byte_at(Field field, ptrdiff_t offset) { return (uint8_t)field.bytes[offset]; }

// Where the bundled facts have this value, so do the general ones.
#define WEAKEN(field, to, cost) \
  if (byte_at(bundled, (const char *)&general->field - (const char *)general) == (uint8_t)(to) && \
      general->field != (to)) \
  general->field = (to), total += (cost)

// A fact that is not named here must be the same.
int general_facts(const Kernel *kernel, const Facts *launch, Field bundled, Facts *general) {
  if (bundled.length != facts_bytes(kernel)) return -1;
  memcpy(general, launch, bundled.length);
  if (!memcmp(general, bundled.bytes, bundled.length)) return 0;
  if (!kernel->body) return -1;
  Survey survey = survey_of(kernel);
  int total = 0;
  for (int rank = launch->grid_rank + 1; rank <= GRID_RANK; rank++) WEAKEN(grid_rank, rank, 1);
  for (int axis = 0; axis < CLUSTER_RANK; axis++) WEAKEN(cluster[axis], 1, 4);
  WEAKEN(split, 1, MUCH_SLOWER);
  WEAKEN(overlap, true, MUCH_SLOWER);
  for (int i = 0; i < kernel->arrays.count; i++) {
    int slight = survey.sides[i] ? 1 : 0, cost = needs_alignment(&survey, i) ? MUCH_SLOWER : slight;
    WEAKEN(arrays[i].whole_vectors, false, slight);
    WEAKEN(arrays[i].aligned, false, cost);
    WEAKEN(arrays[i].mappable, false, cost);
    WEAKEN(arrays[i].row_bits, 0, cost);
    WEAKEN(arrays[i].unit_axis, -1, cost);
    WEAKEN(arrays[i].texturable, false, MUCH_SLOWER);
  }
  return memcmp(general, bundled.bytes, bundled.length) ? -1 : total;
}
