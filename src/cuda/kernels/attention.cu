// Flash attention on TF32 tensor cores, which hold half precision exactly. Each warp takes 16
// queries and every KEY_WARPS-th run of 32 keys, straight from memory into its fragments.
//
// The order of a sum's terms is free, and so is that of the output's columns. Both are chosen so
// that a thread reads four neighbouring elements at once, and scores are already laid out as
// weights.
#include "mma.cuh"

constexpr int RUN = 32, KEY_BLOCKS = RUN / 8, QUERY_WARPS = WARPS / KEY_WARPS;
constexpr int HEAD_CHUNKS = (HEAD_SIZE + 15) / 16, VALUE_CHUNKS = (VALUE_SIZE + 31) / 32;

// One thread's part of 16 rows: rows `quad` and `quad + 8`, in the halves of each array.
struct State {
  float largest[2], total[2];
  float mixed[VALUE_CHUNKS][4]
             [4];  // [chunk][e][2 * half + c] is column 32 * chunk + 8 * part + 4 * c + e
};

// exp(x - largest). It is 0, not NaN, while all that was seen is masked.
__forceinline__ float weight(float x, float largest) {
  return exp2f((x - (largest == -INFINITY ? 0 : largest)) * 1.44269504f);
}

__forceinline__ void rescale(State &state, int half, float largest) {
  const float factor = weight(state.largest[half], largest);
  state.largest[half] = largest;
  state.total[half] *= factor;
  EACH (chunk, VALUE_CHUNKS)
    EACH (e, 4)
      EACH (c, 2) state.mixed[chunk][e][2 * half + c] *= factor;
}

__forceinline__ void merge_warps(State &state, int warp, int lane) {
  __shared__ State others[WARPS - 1][32];
  if (warp) others[warp - 1][lane] = state;
  __syncthreads();
  if (warp) return;
  EACH (w, WARPS - 1)
    EACH (half, 2) {
      const State &other = others[w][lane];
      rescale(state, half, fmaxf(state.largest[half], other.largest[half]));
      const float factor = weight(other.largest[half], state.largest[half]);
      state.total[half] += factor * other.total[half];
      EACH (chunk, VALUE_CHUNKS)
        EACH (e, 4)
          EACH (c, 2)
            state.mixed[chunk][e][2 * half + c] += factor * other.mixed[chunk][e][2 * half + c];
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) attention(const __grid_constant__ Args a) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, quad = lane / 4, part = lane % 4;
  const Index tiles = (QUERIES + 16 * QUERY_WARPS - 1) / (16 * QUERY_WARPS);
  const Index batch = blockIdx.x / tiles / HEADS, head = blockIdx.x / tiles % HEADS,
              key_head = head / GROUP;
  const Index top = (blockIdx.x % tiles * QUERY_WARPS + warp / KEY_WARPS) * 16;
  const Index rows[2] = {min(top + quad, QUERIES - 1), min(top + quad + 8, QUERIES - 1)};
  const i64 lead = i64(KEYS) - i64(QUERIES);
  const Index end = CAUSAL ? Index(max(min(i64(KEYS), top + 16 + lead), 0ll)) : KEYS;
  await_inputs();
  if (top >= QUERIES) return;

  float queries[HEAD_CHUNKS][2][4] = {};
  EACH (chunk, HEAD_CHUNKS)
    EACH (half, 2)
      if (16 * chunk + 4 * part < HEAD_SIZE)
        read_query(a, batch, rows[half], head, 4 * chunk + part, queries[chunk][half]);

  State state = {{-INFINITY, -INFINITY}};
  for (Index first = warp % KEY_WARPS * RUN; first < end; first += KEY_WARPS * RUN) {
    float scores[KEY_BLOCKS][4] = {}, masks[KEY_BLOCKS][4][1],
          values[VALUE_CHUNKS][KEY_BLOCKS][2][4] = {};
    EACH (j, KEY_BLOCKS)
      EACH (c, 2) {
        const Index key = min(first + 8 * j + 2 * part + c, KEYS - 1);
        EACH (half, 2) read_mask(a, batch, head, rows[half], key, masks[j][2 * half + c]);
        EACH (chunk, VALUE_CHUNKS)
          if (32 * chunk + 4 * quad < VALUE_SIZE)
            read_value(a, batch, key, key_head, 8 * chunk + quad, values[chunk][j][c]);
      }
    EACH (chunk, HEAD_CHUNKS) {
      Fragment<4> left[2];
      EACH (k, 2)
        EACH (i, 4) left[k].set(i, queries[chunk][i % 2][2 * k + i / 2]);
      EACH (j, KEY_BLOCKS) {
        float keys[4] = {};
        if (16 * chunk + 4 * part < HEAD_SIZE)
          read_key(a, batch, min(first + 8 * j + quad, KEYS - 1), key_head, 4 * chunk + part, keys);
        EACH (k, 2) {
          Fragment<2> right;
          EACH (i, 2) right.set(i, keys[2 * k + i]);
          multiply_add<float, EXACT>(scores[j], left[k], right);
        }
      }
    }
    EACH (half, 2) {
      float largest = state.largest[half];
      EACH (j, KEY_BLOCKS)
        EACH (c, 2) {
          const Index key = first + 8 * j + 2 * part + c;
          const bool is_seen = key < KEYS && (!CAUSAL || i64(key) <= rows[half] + lead);
          float &score = scores[j][2 * half + c];
          score = is_seen ? score * SCALE + masks[j][2 * half + c][0] : -INFINITY;
          largest = fmaxf(largest, score);
        }
      rescale(state, half, warp_combine<4>(largest, Largest()));
      EACH (j, KEY_BLOCKS)
        EACH (c, 2)
          state.total[half] += scores[j][2 * half + c] =
              weight(scores[j][2 * half + c], state.largest[half]);
    }
    Fragment<4> weights[KEY_BLOCKS];
    EACH (j, KEY_BLOCKS)
      EACH (i, 4) weights[j].set(i, scores[j][i % 2 * 2 + i / 2]);
    EACH (chunk, VALUE_CHUNKS)
      EACH (e, 4) {
        float partial[4] = {};  // tensor cores round towards zero, so long sums are kept outside
        EACH (j, KEY_BLOCKS) {
          Fragment<2> right;
          EACH (c, 2) right.set(c, values[chunk][j][c][e]);
          multiply_add<float, EXACT>(partial, weights[j], right);
        }
        EACH (i, 4) state.mixed[chunk][e][i] += partial[i];
      }
  }

  if constexpr (KEY_WARPS > 1) {
    merge_warps(state, warp, lane);
    if (warp) return;
  }
  EACH (half, 2) {
    const float total = warp_combine<4>(state.total[half], Sum()), inverse = 1 / total;
    const bool is_zero = ZERO_NAN_ROWS ? !(total > 0) : ZERO_MASKED_ROWS && total == 0;
    EACH (chunk, VALUE_CHUNKS)
      EACH (c, 2) {
        float result[4];
        EACH (e, 4) result[e] = is_zero ? 0 : state.mixed[chunk][e][2 * half + c] * inverse;
        const int group = 8 * chunk + 2 * part + c;
        if (top + quad + 8 * half < QUERIES && 4 * group < VALUE_SIZE)
          write(a, batch, rows[half], head, group, result);
      }
  }
}
