// Latent attention. All heads of a row read the same keys, so the heads lie along the vectors.
#include "latent.h"

struct arguments {
  const void *q, *kv, *norm, *weight;
  const float *rope, *kv_scale;
  const int32_t *rows, *pages, *picks;
  void *cache, *out;
  // `queries` has each head's as long as a cached vector. `panels` is a workgroup's own.
  float *queries, *panels, *parts;
  // If it is given, `expand` also keeps its latents here, for the adapters.
  float *attended;
  long layer, splits, row_count, group_x, group_y, group_z;
};

#define HELD_DIM (LATENT + ROPE_DIM)
#define VECTORS CEIL_DIV(HELD_DIM, W)
#define LATENT_VECTORS CEIL_DIV(LATENT, W)
// A split's result: its sums, then its best score and its softmax's sum.
#define PART ((LATENT_VECTORS + 1) * W)
#define FLOOR -1e30f
#define KEYS (2 * HELD)

INLINE long field(const struct arguments *a, long row, int which) { return a->rows[row * ROW_FIELDS + which]; }
INLINE float kv_scale(const struct arguments *a) { return KV_SCALES ? a->kv_scale[0] : 1; }
INLINE long weight_at(long head, long row) { return (head * (KEY_DIM + VALUE_DIM) + row) * LATENT; }

INLINE long held_at(const struct arguments *a, long row, unsigned long position) {
  return vector_at(a->rows + row * ROW_FIELDS, a->pages, a->layer, position);
}

INLINE void write(const struct arguments *a, long row) {
  float held[VECTORS * W] ALIGNED, factor = norm_factor(DTYPE, a->kv, row * HELD_DIM, LATENT, EPS);
  for (int i = 0; i < LATENT; i += W)
    store(F32, held, i, load_some(DTYPE, a->kv, row * HELD_DIM + i, LATENT - i) * factor * load_some(NORM, a->norm, i, LATENT - i));
  rotate(a->rope + row * ROPE_DIM, DTYPE, a->kv, row * HELD_DIM + LATENT, held + LATENT);
  long at = held_at(a, row, field(a, row, POSITION));
  for (int i = 0; i < HELD_DIM; i += W) {
    vf scaled = load_some(F32, held, i, HELD_DIM - i) / kv_scale(a);
    store_some(KV_DTYPE, a->cache, at + i, HELD_DIM - i, for_cache(KV_DTYPE, scaled));
  }
}

// One head's queries of ROWS rows. The workgroups of the first head also write those rows to the cache.
INLINE void absorb(const struct arguments *a) {
  long head = a->group_x, first = a->group_y * ROWS, count = MIN(ROWS, a->row_count - first);
  float given[ROWS][ROUND_UP(KEY_DIM, W)] ALIGNED;
  vf sums[ROWS][LATENT_VECTORS] ALIGNED;
  for (long m = 0; m < count; m++) {
    long at = ((first + m) * HEADS + head) * (KEY_DIM + ROPE_DIM);
    for (int i = 0; i < KEY_DIM; i += W) store(F32, given[m], i, load_some(DTYPE, a->q, at + i, KEY_DIM - i));
    for (int i = 0; i < LATENT_VECTORS; i++) sums[m][i] = 0;
    rotate(a->rope + (first + m) * ROPE_DIM, DTYPE, a->q, at + KEY_DIM, a->queries + ((first + m) * HEADS + head) * HELD_DIM + LATENT);
    if (!head && field(a, first + m, POSITION) >= 0) write(a, first + m);
  }
  for (int d = 0; d < KEY_DIM; d += 8)
    for (int i = 0; i < LATENT_VECTORS; i++) {
      vf weights[8];
      UNROLL for (int j = 0; j < 8; j++)
        weights[j] = load_some(WEIGHT, a->weight, weight_at(head, MIN(d + j, KEY_DIM - 1)) + i * W, LATENT - i * W);
      for (long m = 0; m < count; m++) UNROLL for (int j = 0; j < 8; j++) sums[m][i] += given[m][d + j] * weights[j];
    }
  for (long m = 0; m < count; m++)
    for (int i = 0; i < LATENT_VECTORS; i++)
      store_some(F32, a->queries, ((first + m) * HEADS + head) * HELD_DIM + i * W, LATENT - i * W, sums[m][i]);
}

// Up to PANEL heads of one row, and one split of its keys.
INLINE void attend(const struct arguments *a) {
  long row = a->group_z, head = a->group_y * PANEL, count = MIN(PANEL, HEADS - head), length = field(a, row, POSITION) + 1;
  if (PICKED) length = MIN(length, PICKED);
  long span = ROUND_UP(CEIL_DIV(length, a->splits), KEYS), start = a->group_x * span, end = MIN(start + span, length);
  long own = (row * CEIL_DIV(HEADS, PANEL) + a->group_y) * a->splits + a->group_x;
  vf (*q)[2] = (void *)(a->panels + own * 4 * VECTORS * W * W), (*sums)[2] = q + VECTORS * W;
  vf scores[KEYS][2] ALIGNED, tile[KEYS][VECTORS] ALIGNED, square[W] ALIGNED, best[2] = {FLOOR, FLOOR}, totals[2] = {0.f, 0.f};
  for (int half = 0; half < 2; half++)
    for (int i = 0; i < VECTORS; i++) {
      UNROLL for (int m = 0; m < W; m++) {
        long at = (row * HEADS + head + MIN(half * W + m, count - 1)) * HELD_DIM + i * W;
        square[m] = load_some(F32, a->queries, at, HELD_DIM - i * W) * ((float)SCALE * kv_scale(a));
      }
      transpose(square);
      UNROLL for (int d = 0; d < W; d++) q[i * W + d][half] = square[d], sums[i * W + d][half] = 0;
    }
  for (long base = start; base < end; base += KEYS) {
    for (int t = 0; t < KEYS; t++) {
      long key = MIN(base + t, end - 1), at = held_at(a, row, PICKED ? a->picks[row * PICKED + key] : key);
      for (int i = 0; i < VECTORS; i++) tile[t][i] = load_some(KV_DTYPE, a->cache, at + i * W, HELD_DIM - i * W);
      scores[t][0] = scores[t][1] = base + t < end ? 0 : -INFINITY;
    }
    for (int t = 0; t < KEYS; t += HELD) multiply_panel(HELD, &scores[t], (float *)tile[t], VECTORS * W, 1, q, HELD_DIM);
    for (int half = 0; half < 2; half++) {
      vf top = best[half];
      for (int t = 0; t < KEYS; t++) top = at_least(top, scores[t][half]);
      vf fade = exponential(best[half] - top);
      if (__builtin_reduce_or(top > best[half]))
        for (int d = 0; d < LATENT; d++) sums[d][half] *= fade;
      best[half] = top, totals[half] *= fade;
      for (int t = 0; t < KEYS; t++) totals[half] += scores[t][half] = exponential(scores[t][half] - top);
    }
    for (int d = 0; d < LATENT; d += W / 2) multiply_panel(W / 2, &sums[d], (float *)tile + d, 1, VECTORS * W, scores, KEYS);
  }
  for (int half = 0; half * W < count; half++)
    for (int i = 0; i < LATENT_VECTORS; i++) {
      UNROLL for (int d = 0; d < W; d++) square[d] = sums[i * W + d][half];
      transpose(square);
      for (long m = 0; m < MIN(W, count - half * W); m++) {
        float *part = a->parts + ((row * HEADS + head + half * W + m) * a->splits + a->group_x) * PART;
        store(F32, part, i * W, square[m]);
        part[PART - 2] = best[half][m], part[PART - 1] = totals[half][m];
      }
    }
}

// Merges the splits of one head for ROWS rows, and makes its values from those latents.
INLINE void expand(const struct arguments *a) {
  long head = a->group_x, first = a->group_y * ROWS, count = MIN(ROWS, a->row_count - first);
  vf latents[ROWS][LATENT_VECTORS] ALIGNED;
  for (long m = 0; m < count; m++) {
    const float *parts = a->parts + ((first + m) * HEADS + head) * a->splits * PART;
    float best = FLOOR, total = 0;
    for (long s = 1; s <= a->splits; s++) best = MAX(best, parts[s * PART - 2]);
    for (long s = 1; s <= a->splits; s++) total += exponential(parts[s * PART - 2] - best)[0] * parts[s * PART - 1];
    for (long s = 0; s < a->splits; s++) {
      vf share = exponential(parts[(s + 1) * PART - 2] - best) * (kv_scale(a) / MAX(1e-30f, total));
      for (int i = 0; i < LATENT_VECTORS; i++) latents[m][i] = (s ? latents[m][i] : 0) + share * load(F32, parts, s * PART + i * W);
    }
    for (int i = 0; a->attended && i < LATENT_VECTORS; i++)
      store_some(F32, a->attended, ((first + m) * HEADS + head) * LATENT + i * W, LATENT - i * W, latents[m][i]);
  }
  for (int v = 0; v < VALUE_DIM; v += W)
    for (long m = 0; m < count; m++) {
      vf products[W] = {0};
      for (int i = 0; i < LATENT_VECTORS; i++)
        UNROLL for (int j = 0; j < W; j++)
          products[j] += latents[m][i] * load_some(WEIGHT, a->weight, weight_at(head, KEY_DIM + MIN(v + j, VALUE_DIM - 1)) + i * W, LATENT - i * W);
      store_some(DTYPE, a->out, ((first + m) * HEADS + head) * VALUE_DIM + v, VALUE_DIM - v, sum_each(products));
    }
}
