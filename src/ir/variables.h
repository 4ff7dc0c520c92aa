// Which of a run's variables the nodes depend on.
#pragma once

#include "ir/graph.h"

// Answers for one set of variables, in time that is linear over all questions.
typedef struct Mentions {
  bool *is_wanted;  // by variable
  bool *is_met;     // by variable: some question has reached it, wanted or not
  uint8_t *known;   // by atom, for those that existed at the start
  int atoms;
} Mentions;

// No variable is wanted at first.
Mentions mentions_create(Graph *g);
bool sym_mentions(Mentions *m, const Sym *sym);
// In the attributes, or in the elements of an OP_HOST.
bool settings_mention(Mentions *m, const Node *node);

// For each variable, whether the region's work can depend on it.
const bool *region_variables(Graph *g, const Region *region);
