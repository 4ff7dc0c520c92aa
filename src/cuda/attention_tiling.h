// Which of the attention kernels runs at which sizes, and how it divides its work.
#pragma once

#include "cuda/kernel.h"

typedef struct {
  Sym *heads;           // of all entries of the batch
  Sym *queries, *keys;  // of each of those
  Sym *tokens;          // fewer than the queries, where heads that share their keys count as one
  DType dtype;
  int head_size, value_size;
  bool is_cached, is_causal;
  bool is_masked;  // or hides keys or queries in some other way that is not the causal one
} AttentionWork;

void add_attention_variants(Kernel *k, const AttentionWork *work);
