// The gated delta rule, token by token in float32, with the state in registers. A team of 16
// threads holds four values for all keys. Each team also reads one token of a tile for the block,
// a tile ahead of its use. With ONLY_CAPTURES it stops after the captured tokens, and writes only
// their updates.
#pragma once
#include "delta.cuh"

namespace steps {

constexpr int TEAM = 16, TILE = THREADS / TEAM, WIDTH = 4 * TILE;
constexpr int QUADS = (KEY_SIZE + 4 * TEAM - 1) / (4 * TEAM);  // of keys, for each thread
constexpr int STATE_LANES = VALUE_MAJOR ? KEY_LANES : VALUE_LANES;

using Quad = Lanes<float, 4>;

__forceinline__ int member() { return threadIdx.x % TEAM; }
__forceinline__ int team() { return threadIdx.x / TEAM; }
__forceinline__ int first_key(int quad) { return 4 * (quad * TEAM + member()); }

// Four elements from `first` on, of which those from SIZE on are zeros.
template <int SIZE, int LANES, class Read>
__forceinline__ Quad read_quad(int first, Read read) {
  Quad quad;
  EACH (i, 4 / LANES) {
    float x[LANES];
    read(min(first / LANES + i, SIZE / LANES - 1), x);
    EACH (e, LANES) quad.lanes[i * LANES + e] = first + i * LANES < SIZE ? x[e] : 0;
  }
  return quad;
}

template <class E>
__forceinline__ void write_values(E *row, int first, const float (&x)[4]) {
  EACH (i, 4 / VALUE_LANES) {
    Lanes<E, VALUE_LANES> out;
    EACH (e, VALUE_LANES) out.lanes[e] = convert<E>(x[i * VALUE_LANES + e]);
    if (first + i * VALUE_LANES < VALUE_SIZE) store(row, first / VALUE_LANES + i, out);
  }
}

struct Tile {
  Quad vectors[TILE][1 + QUERIES][QUADS][TEAM];  // the key, then the queries
  Quad gates[TILE][BY_CHANNEL ? QUADS : 1][BY_CHANNEL ? TEAM : 1];
  Quad values[TILE][TILE];
  float betas[TILE];
};

// A thread's share of one token, in four kinds of input.
struct Token {
  enum Kinds { KEY = 1, QUERY = 2, DECAY = 4, VALUE = 8, ALL = 15 };
  Quad vectors[1 + QUERIES][QUADS], decays[BY_CHANNEL ? QUADS : 1], values;
  float beta[1] = {1};

  __forceinline__ void read(const Args &a, const StatePart &at, Index token, int kinds) {
    EACH (quad, QUADS)
      EACH (i, 1 + QUERIES) {
        if (!(kinds & (i ? QUERY : KEY))) continue;
        const int head = i ? (at.head * QUERIES + i - 1) / (HEADS * QUERIES / QUERY_HEADS)
                           : at.head / (HEADS / KEY_HEADS);
        vectors[i][quad] = read_quad<KEY_SIZE, KEY_LANES>(first_key(quad), [&](int group, auto &x) {
          i ? read_query(a, token, head, group, x) : read_key(a, token, head, group, x);
        });
      }
    if (kinds & DECAY)
      EACH (quad, BY_CHANNEL ? QUADS : 1)
        decays[quad] = read_quad<(BY_CHANNEL ? KEY_SIZE : 1), (BY_CHANNEL ? KEY_LANES : 1)>(
            BY_CHANNEL ? first_key(quad) : 0,
            [&](int group, auto &x) { read_decay(a, token, at.head, group, x); });
    if (!(kinds & VALUE)) return;
    values = read_quad<VALUE_SIZE, VALUE_LANES>(
        at.left + member() % TILE * 4,
        [&](int group, auto &x) { read_value(a, token, at.head, group, x); });
#if HAS_BETA
    read_beta(a, token, at.head, 0, beta);
#endif
  }

  __forceinline__ void share(const Args &a, Tile &tile, int place, int kinds) {
    EACH (i, 1 + QUERIES) {
      if (!(kinds & (i ? QUERY : KEY))) continue;
      float squares = 0;
      EACH (e, 4 * QUADS)
        squares += vectors[i][e / 4].lanes[e % 4] * vectors[i][e / 4].lanes[e % 4];
      const float factor = NORMALIZES ? norm_factor(a, warp_combine<TEAM>(squares, Sum())) : 1;
      EACH (e, 4 * QUADS) vectors[i][e / 4].lanes[e % 4] *= factor;
      EACH (quad, QUADS) tile.vectors[place][i][quad][member()] = vectors[i][quad];
    }
    if (kinds & DECAY)
      EACH (quad, BY_CHANNEL ? QUADS : 1) {
        Quad gates;
        EACH (e, 4) gates.lanes[e] = expf(decays[quad].lanes[BY_CHANNEL ? e : 0]);
        if (BY_CHANNEL || !member()) tile.gates[place][quad][member()] = gates;
      }
    if (kinds & VALUE && member() < TILE) tile.values[place][member()] = values;
    if (kinds & VALUE && !member()) tile.betas[place] = beta[0];
  }
};

struct State {
  const StatePart &at;
  const int left = at.left + 4 * team();
  float held[4 * QUADS][4];  // by key, then by value

  // Calls visit(element, lane) for each run of STATE_LANES; lane(e) is where it holds the e-th.
  template <class Visit>
  __forceinline__ void each_run(Visit visit) {
    EACH (i, 4 * QUADS)
      EACH (j, 4) {
        const int key = first_key(i / 4) + i % 4;
        if ((VALUE_MAJOR ? i : j) % STATE_LANES || (KEY_SIZE % (4 * TEAM) && key >= KEY_SIZE) ||
            (VALUE_SIZE % WIDTH && left + j >= VALUE_SIZE))
          continue;
        visit(at.element(key, left + j),
              [&](int e) -> float & { return VALUE_MAJOR ? held[i + e][j] : held[i][j + e]; });
      }
  }

  __forceinline__ void read(const float *past) {
    EACH (i, 16 * QUADS) held[i / 4][i % 4] = 0;
    each_run([&](Index element, auto lane) {
      const auto run = load<STATE_LANES>(past + element, 0);
      EACH (e, STATE_LANES) lane(e) = run.lanes[e];
    });
  }

  __forceinline__ void write(const Args &a) {
    each_run([&](Index element, auto lane) {
      Lanes<float, STATE_LANES> run;
      EACH (e, STATE_LANES) run.lanes[e] = lane(e);
      store(NEW_STATE + element, 0, run);
    });
  }

  __forceinline__ void recall(const Quad (&vector)[QUADS][TEAM], float (&sums)[4]) const {
    EACH (j, 4) sums[j] = 0;
    EACH (quad, QUADS) {
      const Quad x = vector[quad][member()];
      EACH (i, 16) sums[i % 4] += x.lanes[i / 4] * held[4 * quad + i / 4][i % 4];
    }
    EACH (j, 4) sums[j] = warp_combine<TEAM>(sums[j], Sum());
  }

  __forceinline__ void update(const Tile &tile, int token, float (&updates)[4]) {
    EACH (quad, QUADS) {
      const Quad gates = tile.gates[token][BY_CHANNEL ? quad : 0][BY_CHANNEL ? member() : 0];
      EACH (i, 16) held[4 * quad + i / 4][i % 4] *= gates.lanes[i / 4];
    }
    const Quad values = tile.values[token][team()];
    if (HAS_BETA) recall(tile.vectors[token][0], updates);
    EACH (j, 4)
      updates[j] = HAS_BETA ? tile.betas[token] * (values.lanes[j] - updates[j]) : values.lanes[j];
    EACH (quad, QUADS) {
      const Quad key = tile.vectors[token][0][quad][member()];
      EACH (i, 16) held[4 * quad + i / 4][i % 4] += key.lanes[i / 4] * updates[i % 4];
    }
  }
};

__forceinline__ void capture(const Args &a, const State &state, Index slot, const float (&x)[4]) {
#if CAPTURED
  const Index row = (state.at.sequence * CAPTURED + slot) * HEADS + state.at.head;
  if (slot < CAPTURED && !member()) write_values(UPDATES + row * VALUE_SIZE, state.left, x);
#endif
}

__forceinline__ void answer(const Args &a, const State &state, const Tile &tile, int place,
                            Index token) {
  EACH (i, QUERIES) {
    float sums[4];
    state.recall(tile.vectors[place][1 + i], sums);
    EACH (j, 4) sums[j] *= SCALE;
    const Index row = (token * HEADS + state.at.head) * QUERIES + i;
    if (!member()) write_values(OUTPUT + row * VALUE_SIZE, state.left, sums);
  }
}

__forceinline__ void take_token(const Args &a, State &state, const Tile &tile, int place,
                                Index first, Index offset) {
  float updates[4];
  state.update(tile, place, updates);
  if (IS_SINGLE) state.write(a);  // the stores leave while the outputs are summed
  capture(a, state, offset, updates);
  if (!ONLY_CAPTURES) answer(a, state, tile, place, first + offset);
}

// `meet` waits for all THREADS.
template <class Meet>
__forceinline__ void take_all(const Args &a, State &state, Tile &tile, Index first, Index count,
                              Meet meet) {
  Token next;
  const auto read_from = [&](Index done) {
    if (done < count) next.read(a, state.at, first + min(done + team(), count - 1), Token::ALL);
  };
  read_from(0);
  for (Index done = 0; done < count; done += TILE) {
    if (done) meet();
    next.share(a, tile, team(), Token::ALL);
    meet();
    read_from(done + TILE);
#pragma unroll 2
    for (int place = 0; place < int(min(count - done, Index(TILE))); place++)
      take_token(a, state, tile, place, first, done + place);
  }
}

}  // namespace steps
