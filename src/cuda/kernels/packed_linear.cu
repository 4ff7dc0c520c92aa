// One output of up to ROWS rows for each warp. Its lanes take the weight's row in pieces, each of
// which is one load and lies within one block.
constexpr int WORD_FIELDS = 32 / BITS, PIECE_FIELDS = PIECE_WORDS * WORD_FIELDS, IN_FLIGHT = 4;
constexpr u32 FIELD_MASK = (1u << BITS) - 1;

struct Piece {
  Lanes<u32, PIECE_WORDS> fields;
  float scale, zero;
};

__forceinline__ Piece load_piece(const Args &a, Index column, Index place) {
  const Index block = place / PIECES_OF_A_BLOCK;
  Piece piece;
  piece.fields = load<PIECE_WORDS>(reinterpret_cast<const u32 *>(WEIGHT),
                                   column * BLOCKS * PIECES_OF_A_BLOCK + place);
  piece.scale = widen(SCALES[column * BLOCKS + block]);
#if defined(PACKED_ZEROS)
  constexpr Index BYTE_FIELDS = 8 / BITS;
  const u32 byte =
      PACKED_ZEROS[column * ((BLOCKS + BYTE_FIELDS - 1) / BYTE_FIELDS) + block / BYTE_FIELDS];
  piece.zero = float(byte >> block % BYTE_FIELDS * BITS & FIELD_MASK);
#elif defined(FLOAT_ZEROS)
  piece.zero = widen(FLOAT_ZEROS[column * BLOCKS + block]);
#else
  piece.zero = 1 << (BITS - 1);
#endif
  return piece;
}

// A field as the low bits of 2^23 becomes a float by a subtraction, which is faster than `cvt`.
__forceinline__ float field(const Piece &piece, int i) {
  const u32 bits = piece.fields.lanes[i / WORD_FIELDS] >> i % WORD_FIELDS * BITS & FIELD_MASK;
  return __uint_as_float(0x4b000000u | bits) - 8388608.f;
}

// LANES divides K, so a group of inputs lies wholly inside a row or wholly in its padding.
__forceinline__ float piece_product(const Args &a, const Piece &piece, Index row, Index place) {
  float sum = 0;
  EACH (group, PIECE_FIELDS / LANES) {
    const Index first = place * PIECE_FIELDS + group * LANES;
    if (first >= K) continue;
    const Lanes<T, LANES> x = load<LANES>(INPUT, (row * K + first) / LANES);
    EACH (i, LANES) sum += widen(x.lanes[i]) * (field(piece, group * LANES + i) - piece.zero);
  }
  return sum * piece.scale;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    packed_linear(const __grid_constant__ Args a) {
  const Index lane = threadIdx.x % 32, top = blockIdx.y * ROWS;
  const Index column = Index(blockIdx.x) * WARPS + threadIdx.x / 32;
  const Index count = column < N ? (K + PIECE_FIELDS - 1) / PIECE_FIELDS : 0;
  Piece pieces[IN_FLIGHT] = {};
  if (!CONSTANT_WEIGHTS) await_inputs();
  EACH (i, IN_FLIGHT)
    if (lane + 32 * i < count) pieces[i] = load_piece(a, column, lane + 32 * i);
  if (CONSTANT_WEIGHTS) await_inputs();
  float sums[ROWS] = {};
  for (Index first = lane; first < count; first += 32 * IN_FLIGHT) {
    EACH (i, IN_FLIGHT) {
      const Index place = first + 32 * i, next = place + 32 * IN_FLIGHT;
      if (place >= count) continue;
      const Piece piece = pieces[i];
      if (next < count) pieces[i] = load_piece(a, column, next);
      EACH (row, ROWS)
        if (top + row < M) sums[row] += piece_product(a, piece, top + row, place);
    }
  }
  float own = 0;
  EACH (row, ROWS) {
    const float total = warp_combine<32>(sums[row], Sum());
    if (lane == row) own = total;
  }
  if (column >= N || lane >= ROWS || top + lane >= M) return;
  float result[1];
  read_bias(a, column, result);
  result[0] += own;
  write(a, top + lane, column, result);
}
