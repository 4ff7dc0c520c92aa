// The inner loops of products and convolutions. A part of vector_code.h.

// Each stretch of the depth is summed from zero, which keeps more digits than one long sum.
INLINE void multiply_vectors(const Tile *t, int vectors) {
  Floats sums[TILE_ROWS][PANEL_VECTORS];
  UNROLLED for (int r = 0; r < TILE_ROWS; r++) UNROLLED for (int v = 0; v < vectors; v++)
      sums[r][v] = (Floats){0};
  const float *panel = t->panel;
  for (int64_t k = 0; k < t->depth; k++, panel += t->panel_stride) {
    int64_t offset = t->offsets[k];
    Floats columns[PANEL_VECTORS];
    UNROLLED for (int64_t v = 0; v < vectors; v++) columns[v] = load(panel + v * LANES);
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
      Floats x = splat(t->rows[r][offset]);
      UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] += x * columns[v];
    }
  }
  const float *start = t->start;
  float *out = t->out;
  bool is_integer = t->is_integer;
  int64_t rows = t->row_count, width = t->columns;
  int64_t start_stride = t->start_stride, out_stride = t->out_stride;
  UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
    if (r >= rows) break;
    UNROLLED for (int64_t v = 0; v < vectors; v++) {
      int64_t left = v + 1 < vectors ? LANES : width - v * LANES;
      Floats sum = start ? load_some(start + r * start_stride + v * LANES, left, 0) : splat(0);
      sum = is_integer ? (Floats)((Bits)sum + (Bits) __builtin_convertvector(sums[r][v], Words))
                       : sum + sums[r][v];
      store_some(out + r * out_stride + v * LANES, sum, left);
    }
  }
}

static TARGET void multiply(const Tile *tile) {
  switch (ceil_div(tile->columns, LANES)) {
    case 1: multiply_vectors(tile, 1); break;
#if PANEL_VECTORS == 4
    case 2: multiply_vectors(tile, 2); break;
    case 3: multiply_vectors(tile, 3); break;
#endif
    default: multiply_vectors(tile, PANEL_VECTORS);
  }
}

INLINE void transpose_square(const float *const *lines, int64_t first, int64_t count, float *panel,
                             int64_t panel_stride, int64_t columns) {
  Floats square[LANES], zipped[LANES];
  UNROLLED for (int i = 0; i < LANES; i++) square[i] = load_some(lines[i] + first, count, 0);
  UNROLLED for (int width = LANES; width > 1; width /= 2) {
    UNROLLED for (int64_t i = 0; i < LANES / 2; i++) {
      zipped[2 * i] = zip_low(square[i], square[i + LANES / 2]);
      zipped[2 * i + 1] = zip_high(square[i], square[i + LANES / 2]);
    }
    UNROLLED for (int i = 0; i < LANES; i++) square[i] = zipped[i];
  }
  UNROLLED for (int i = 0; i < LANES; i++) if (i < count)
      store_some(panel + (first + i) * panel_stride, square[i], columns);
}

static TARGET void transpose(const float *const *lines, int64_t depth, float *panel,
                             int64_t panel_stride) {
  int64_t k = 0;
  for (; k + LANES <= depth; k += LANES)
    transpose_square(lines, k, LANES, panel, panel_stride, LANES);
  if (k < depth) transpose_square(lines, k, depth - k, panel, panel_stride, LANES);
}

static TARGET void dot(const float *x, const float *const *lines, int64_t count, float *out_sums) {
  Floats sums[4] = {{0}};
  EACH_VECTOR(Floats a = load_some(x + i, left, 0);
              UNROLLED for (int n = 0; n < 4; n++) sums[n] += a * load_some(lines[n] + i, left, 0))
  UNROLLED for (int n = 0; n < 4; n++) out_sums[n] = total(sums[n]);
}

INLINE void depthwise_pixels(const DepthwiseLine *line, int64_t first, int pixels, int64_t channel,
                             int64_t left) {
  Floats sums[8] = {{0}};
  const float *x = line->x + first * line->pixel_stride + channel;
  for (int64_t tap = 0; tap < line->taps; tap++) {
    Floats weight = load_some(line->weight + tap * line->channels + channel, left, 0);
    UNROLLED for (int p = 0; p < pixels; p++) sums[p] +=
        weight * load_some(x + line->offsets[tap] + p * line->pixel_stride, left, 0);
  }
  UNROLLED for (int p = 0; p < pixels; p++)
      store_some(line->out + (first + p) * line->channels + channel, sums[p], left);
}

INLINE void depthwise_channels(const DepthwiseLine *line, int64_t first, int pixels) {
  int64_t channel = 0;
  for (; channel + LANES <= line->channels; channel += LANES)
    depthwise_pixels(line, first, pixels, channel, LANES);
  if (channel < line->channels)
    depthwise_pixels(line, first, pixels, channel, line->channels - channel);
}

static TARGET void depthwise(const DepthwiseLine *shared) {
  DepthwiseLine line = *shared;
  int64_t pixel = 0;
  for (; pixel + 8 <= line.pixels; pixel += 8) depthwise_channels(&line, pixel, 8);
  for (; pixel < line.pixels; pixel++) depthwise_channels(&line, pixel, 1);
}

// ---- Quantized weights

INLINE int field_at(const uint8_t *bytes, int64_t bits, int64_t index) {
  return bytes[index * bits >> 3] >> (index * bits & 7) & ((1 << bits) - 1);
}

INLINE float zero_point(const Quantized *w, int64_t row, int64_t block) {
  if (w->zeros) return w->zeros[row * w->blocks + block];
  if (!w->packed_zeros) return (float)(1 << (w->bits - 1));
  return (float)field_at(w->packed_zeros + row * ((w->blocks * w->bits + 7) >> 3), w->bits, block);
}

// The weights that the low four bits of each lane stand for.
INLINE Floats from_nibbles(Words fields, float zero, float scale) {
#if LANES == 16
  Floats steps = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return _mm512_permutexvar_ps((__m512i)fields, (steps - zero) * scale);
#else
  return (floats_of(fields & 15) - zero) * scale;
#endif
}

static TARGET void dequantize(const Quantized *w, int64_t row, int64_t first, int64_t count,
                              float *out) {
  const uint8_t *bytes = w->bytes + row * (w->blocks * w->block * w->bits / 8);
  int64_t end = (int64_t)align_up(first + count, MOST_LANES);
  for (int64_t k = first, block = first / w->block; k < end; block++) {
    float zero = zero_point(w, row, block), scale = w->scales[row * w->blocks + block];
    int64_t stop = min64(end, (block + 1) * w->block);
    for (; w->bits == 4 && k + 2L * LANES <= stop; k += 2L * LANES) {
      Words fields = load_bytes(bytes + (k >> 1));
      Floats even = from_nibbles(fields, zero, scale), odd = from_nibbles(fields >> 4, zero, scale);
      store(out + (k - first), zip_low(even, odd));
      store(out + (k - first) + LANES, zip_high(even, odd));
    }
    for (; w->bits == 8 && k < stop; k += LANES)
      store(out + (k - first), (floats_of(load_bytes(bytes + k)) - zero) * scale);
    for (; k < stop; k++) out[k - first] = ((float)field_at(bytes, w->bits, k) - zero) * scale;
  }
}

INLINE void dot_nibble_rows(const Quantized *w, const float *x, int64_t row, int rows,
                            int64_t block_bytes, bool has_zeros, float *out_sums) {
  enum { AHEAD = 4096 };
  int64_t row_bytes = w->blocks * block_bytes;
  const uint8_t *bytes = w->bytes + row * row_bytes, *next = bytes + AHEAD;
  const float *scales = w->scales + row * w->blocks;
  Floats even[4] = {{0}}, odd[4] = {{0}};
  for (int64_t block = 0; block < w->blocks; block++)
    for (int64_t i = 0; i < block_bytes; i += LANES, bytes += LANES, x += 2L * LANES) {
      __builtin_prefetch(next);
      next += (int64_t)rows * LANES;
      UNROLLED for (int r = 0; r < rows; r++) {
        float zero = has_zeros ? zero_point(w, row + r, block) : 8;
        float scale = scales[r * w->blocks + block];
        Words fields = load_bytes(bytes + r * row_bytes);
        even[r] += load(x) * from_nibbles(fields, zero, scale);
        odd[r] += load(x + LANES) * from_nibbles(fields >> 4, zero, scale);
      }
    }
  UNROLLED for (int r = 0; r < rows; r++) out_sums[r] = total(even[r] + odd[r]);
}

static TARGET void dot_nibbles(const Quantized *w, const float *x, int64_t first_row, int64_t rows,
                               float *out_sums) {
  bool has_zeros = w->zeros || w->packed_zeros;
  int64_t r = 0, bytes = w->block / 2;
  for (; !has_zeros && w->block == 32 && r + 4 <= rows; r += 4)  // the most common, unrolled
    dot_nibble_rows(w, x, first_row + r, 4, 16, false, out_sums + r);
  for (; r + 4 <= rows; r += 4) dot_nibble_rows(w, x, first_row + r, 4, bytes, true, out_sums + r);
  for (; r < rows; r++) dot_nibble_rows(w, x, first_row + r, 1, bytes, true, out_sums + r);
}
