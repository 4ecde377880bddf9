// Paged attention: split decode attention for single rows, and flash attention for runs of rows.
#include "numbers.h"

struct arguments {
  const void *qkv, *q_norm, *k_norm, *sinks;
  const float *rope, *kv_scale;
  const int32_t *rows, *pages;
  void *cache, *out;
  float *parts;
  long layer, stored, splits, first_row, row_count, group_x, group_y, group_z;
};

#define GROUP (HEADS / KV_HEADS)
#define VECTORS CEIL_DIV(HEAD_DIM, W)
#define PADDED_DIM (VECTORS * W)
#define TO_VALUES ((long)KV_HEADS * PAGE_SIZE * HEAD_DIM)
// A split's result: its sums, then its best score and its softmax's sum.
#define PART (PADDED_DIM + W)
// Below any score. It is finite, so that a row with nothing to see gives zeros rather than NaN.
#define FLOOR -1e30f

INLINE long field(const struct arguments *a, long row, int which) { return a->rows[row * ROW_FIELDS + which]; }
INLINE float kv_scale(const struct arguments *a, int of_values) { return KV_SCALES ? a->kv_scale[of_values * (KV_SCALES - 1)] : 1; }
// `head` counts those of q, of k and of v. With GATED, a gate follows each of q's.
INLINE long head_at(long row, long head) { return (row * ((1 + GATED) * HEADS + KV_MATRICES * KV_HEADS) + head + GATED * MIN(head, HEADS)) * HEAD_DIM; }

INLINE vf gate(const struct arguments *a, long row, long head, int i) {
  return GATED ? 1.f / (1.f + exponential(-load_some(DTYPE, a->qkv, head_at(row, head) + HEAD_DIM + i * W, HEAD_DIM - i * W))) : 1.f;
}

INLINE vf capped(vf scores) {
  if (SCORE_CAP == 0) return scores;
  vf fade = exponential(magnitude(scores) * (-2 / (float)SCORE_CAP));
  return pick(scores < 0, -(float)SCORE_CAP, (float)SCORE_CAP) * (1.f - fade) / (1.f + fade);
}

// A softmax that starts with a sink has seen one score, and no value.
INLINE float sink(const struct arguments *a, long head) { return SINKS ? load_some(SINKS, a->sinks, head, 1)[0] : FLOOR; }
INLINE long oldest_seen(long position) { return WINDOW ? MAX(0, position + 1 - WINDOW) : 0; }

// Where the key of a position in the sequence of `row` is.
INLINE long key_at(const struct arguments *a, long row, long kv_head, unsigned long position) {
  unsigned room = layer_room(a->layer, LAYERS), nth = PAGE_PARTS > 1 ? layer_index(a->layer) / room : 0;
  long part = a->pages[field(a, row, FIRST_PAGE) + position / PAGE_SIZE * PAGE_PARTS + nth];
  return ((layer_slot(part, a->layer - nth * room, LAYERS) * 2 * KV_HEADS + kv_head) * PAGE_SIZE + position % PAGE_SIZE) * HEAD_DIM;
}

// A head of `qkv` after its norm and RoPE.
static void rotate(const struct arguments *a, long row, long head, const void *norm, vf out[VECTORS]) {
  float factor = QK_NORM ? norm_factor(DTYPE, a->qkv, head_at(row, head), HEAD_DIM, EPS) : 1;
  for (int i = 0; i < VECTORS; i++) {
    out[i] = load_some(DTYPE, a->qkv, head_at(row, head) + i * W, HEAD_DIM - i * W);
    if (QK_NORM) out[i] = out[i] * factor * load_some(QK_NORM, norm, i * W, HEAD_DIM - i * W);
    if (GROWTH_SPAN && head < HEADS) out[i] *= 1.f + (float)GROWTH * logarithm(1 + MAX(0, field(a, row, POSITION)) / MAX(1, GROWTH_SPAN));
  }
  for (int i = 0, half = ROPE_DIM / 2; i < half; i += W) {
    vf cos = load_some(F32, a->rope, row * ROPE_DIM + i, half - i), low = load_some(F32, out, i, half - i);
    vf sin = load_some(F32, a->rope, row * ROPE_DIM + half + i, half - i), high = load_some(F32, out, half + i, half - i);
    store_some(F32, out, i, half - i, low * cos - high * sin);
    store_some(F32, out, half + i, half - i, high * cos + low * sin);
  }
}

INLINE void write(const struct arguments *a, long row, long kv_head) {
  vf key[VECTORS] ALIGNED;
  rotate(a, row, HEADS + kv_head, a->k_norm, key);
  long at = key_at(a, row, kv_head, field(a, row, POSITION));
  long value = head_at(row, HEADS + (KV_MATRICES - 1) * KV_HEADS + kv_head);
  float factor = NORMS_VALUES ? norm_factor(DTYPE, a->qkv, value, HEAD_DIM, EPS) : 1;
  for (int i = 0; i < VECTORS; i++) {
    long count = HEAD_DIM - i * W;
    vf both[2] = {key[i], factor * load_some(DTYPE, a->qkv, value + i * W, count)};
    for (int v = 0; v < 2; v++) {
      vf scaled = both[v] / kv_scale(a, v);
      store_some(KV_DTYPE, a->cache, at + v * TO_VALUES + i * W, count, for_cache(KV_DTYPE, scaled));
    }
  }
}

INLINE void store_rows(const struct arguments *a) {
  for (long row = a->group_x * W; row < MIN((a->group_x + 1) * W, a->row_count); row++)
    for (long kv_head = 0; kv_head < KV_HEADS && field(a, row, POSITION) >= 0; kv_head++) write(a, row, kv_head);
}

// Where `count` keys from `start` on are. Other slots may hold NaN, so the nearest key that `row` or a later
// one sees stands in for them.
INLINE void find_keys(const struct arguments *a, long row, long kv_head, long start, long end, int count, long at[]) {
  long oldest = oldest_seen(field(a, row, POSITION));
  if (start >= oldest && start + count <= end && start % PAGE_SIZE + count <= PAGE_SIZE) {
    long first = key_at(a, row, kv_head, start);
    for (int t = 0; t < count; t++) at[t] = first + t * HEAD_DIM;
  } else {
    for (int t = 0; t < count; t++) at[t] = key_at(a, row, kv_head, MAX(oldest, MIN(start + t, end - 1)));
  }
}

INLINE void widen(const struct arguments *a, const long at[], long offset, int count, vf tile[][VECTORS]) {
  for (int t = 0; t < count; t++)
    UNROLL for (int i = 0; i < VECTORS; i++) tile[t][i] = load_some(KV_DTYPE, a->cache, at[t] + offset + i * W, HEAD_DIM - i * W);
}

INLINE void prefetch_token(const struct arguments *a, long at) {
  UNROLL for (int line = 0; line < HEAD_DIM * size_of(KV_DTYPE); line += 64)
    __builtin_prefetch((const char *)a->cache + at * size_of(KV_DTYPE) + line);
}

// One row, the query heads of one KV head, and one split of the keys. Unless the row is already `stored`,
// the split that holds its position writes it first.
INLINE void decode(const struct arguments *a) {
  long kv_head = a->group_y, row = a->group_z, position = field(a, row, POSITION);
  long oldest = oldest_seen(position), aligned = oldest / W * W;
  long span = MAX(4 * W, ROUND_UP(CEIL_DIV(position + 1 - aligned, a->splits), W));
  long start = aligned + a->group_x * span, end = MIN(start + span, position + 1);
  if (KV_MATRICES && !a->stored && start <= position && position < end) write(a, row, kv_head);

  vf q[GROUP][VECTORS] ALIGNED, sums[GROUP][VECTORS] ALIGNED, totals[GROUP], keys[W][VECTORS] ALIGNED, values[W][VECTORS] ALIGNED;
  float best[GROUP];
  for (int g = 0; g < GROUP; g++) {
    if (start < end) rotate(a, row, kv_head * GROUP + g, a->q_norm, q[g]);
    best[g] = a->group_x ? FLOOR : sink(a, kv_head * GROUP + g), totals[g] = pick(LANE_IDS == 0, (float)(SINKS && !a->group_x), 0.f);
    for (int i = 0; i < VECTORS; i++) sums[g][i] = 0;
  }
  for (long base = start; base < end; base += W) {
    long at[W], ahead[W];
    find_keys(a, row, kv_head, base, end, W, at);
    find_keys(a, row, kv_head, MIN(base + W, end - 1), end, W, ahead);
    widen(a, at, 0, W, keys), widen(a, at, TO_VALUES, W, values);
    vi seen = (LANE_IDS + (int)base < (int)end) & (LANE_IDS + (int)base >= (int)oldest);
    for (int g = 0; g < GROUP; g++) {
      for (int t = g; t < W; t += GROUP) prefetch_token(a, ahead[t]), prefetch_token(a, ahead[t] + TO_VALUES);
      vf products[W];
      UNROLL for (int t = 0; t < W; t++) {
        products[t] = q[g][0] * keys[t][0];
        UNROLL for (int i = 1; i < VECTORS; i++) products[t] += q[g][i] * keys[t][i];
      }
      vf scores = pick(seen, capped(sum_each(products) * ((float)SCALE * kv_scale(a, 0))), -INFINITY);
      if (__builtin_reduce_or(scores > best[g])) {
        float top = largest(scores);
        vf fade = exponential(best[g] - top);
        best[g] = top, totals[g] *= fade;
        for (int i = 0; i < VECTORS; i++) sums[g][i] *= fade;
      }
      float weights[W] ALIGNED;
      totals[g] += *(vf *)weights = exponential(scores - best[g]);
      READ_FROM_MEMORY(weights);
      UNROLL for (int i = 0; i < VECTORS; i++) {
        vf even = sums[g][i], odd = 0;
        UNROLL for (int t = 0; t < W; t += 2) even += weights[t] * values[t][i], odd += weights[t + 1] * values[t + 1][i];
        sums[g][i] = even + odd;
      }
    }
  }
  for (int g = 0; g < GROUP; g++) {
    long head = row * HEADS + kv_head * GROUP + g;
    float total = sum(totals[g]), *part = a->parts + (head * a->splits + a->group_x) * PART;
    for (int i = 0; i < VECTORS; i++) {
      sums[g][i] *= gate(a, row, kv_head * GROUP + g, i);
      if (a->splits > 1) store(F32, part, i * W, sums[g][i]);
      else store_some(DTYPE, a->out, head * HEAD_DIM + i * W, HEAD_DIM - i * W, sums[g][i] * (kv_scale(a, 1) / MAX(1e-30f, total)));
    }
    part[PADDED_DIM] = best[g], part[PADDED_DIM + 1] = total;
  }
}

// Merges the splits of one row.
INLINE void combine(const struct arguments *a) {
  for (long head = a->group_x * HEADS; head < (a->group_x + 1) * HEADS; head++) {
    const float *parts = a->parts + head * a->splits * PART;
    float best = FLOOR, total = 0;
    vf sums[VECTORS] = {0};
    for (long s = 0; s < a->splits; s++) best = MAX(best, parts[s * PART + PADDED_DIM]);
    for (long s = 0; s < a->splits; s++) {
      vf fade = exponential(parts[s * PART + PADDED_DIM] - best);
      total += fade[0] * parts[s * PART + PADDED_DIM + 1];
      for (int i = 0; i < VECTORS; i++) sums[i] += fade * load(F32, parts, s * PART + i * W);
    }
    for (int i = 0; i < VECTORS; i++)
      store_some(DTYPE, a->out, head * HEAD_DIM + i * W, HEAD_DIM - i * W, sums[i] * (kv_scale(a, 1) / MAX(1e-30f, total)));
  }
}

#define KEYS 24

// Up to PANEL rows of one sequence, for one head. The rows lie along the vectors, so the softmax needs no
// sums across lanes. With SPILLS the queries and the sums would not fit the stack, and are in `parts`.
INLINE void attend_run(const struct arguments *a, long row, long count, long head) {
#if SPILLS
  vf (*q)[2] = (void *)(a->parts + (a->group_y * HEADS + head) * 4 * PADDED_DIM * W), (*sums)[2] = q + PADDED_DIM;
#else
  vf q[PADDED_DIM][2] ALIGNED, sums[PADDED_DIM][2] ALIGNED;
#endif
  vf scores[KEYS][2] ALIGNED, tile[KEYS][VECTORS] ALIGNED, square[W] ALIGNED;
  for (int half = 0; half < 2; half++) {
    for (int m = 0; m < W; m++) rotate(a, row + MIN(half * W + m, count - 1), head, a->q_norm, tile[m]);
    for (int i = 0; i < VECTORS; i++) {
      UNROLL for (int m = 0; m < W; m++) square[m] = tile[m][i] * ((float)SCALE * kv_scale(a, 0));
      transpose(square);
      UNROLL for (int d = 0; d < W; d++) q[i * W + d][half] = square[d], sums[i * W + d][half] = 0;
    }
  }
  long first = field(a, row, POSITION), end = first < 0 ? 0 : SEES_AHEAD ? field(a, row + count - 1, EXTENT) : first + count;
  // Every row sees the keys before `shared`, if there is no window.
  long shared = SEES_AHEAD ? field(a, row, EXTENT) : first;
  vi extents[2];
  for (int m = 0; SEES_AHEAD && m < PANEL; m++) extents[m / W][m % W] = field(a, row + MIN(m, count - 1), EXTENT);
  vf best[2] = {sink(a, head), sink(a, head)}, totals[2] = {SINKS ? 1.f : 0.f, SINKS ? 1.f : 0.f};
  for (long base = oldest_seen(first); base < end; base += KEYS) {
    long at[KEYS];
    find_keys(a, row, head / GROUP, base, end, KEYS, at);
    widen(a, at, 0, KEYS, tile);
    for (int t = 0; t < KEYS; t++) scores[t][0] = scores[t][1] = 0;
    for (int t = 0; t < KEYS; t += HELD) multiply_panel(HELD, &scores[t], (float *)tile[t], PADDED_DIM, 1, q, HEAD_DIM);
    for (int half = 0; half < 2; half++) {
      vf top = best[half];
      for (int t = 0; t < KEYS; t++) {
        scores[t][half] = capped(scores[t][half]);
        if (WINDOW || base + KEYS > shared) {
          vi age = LANE_IDS + (int)(first + half * W - base - t);
          vi reached = SEES_AHEAD ? extents[half] > (int)(base + t) : age >= 0;
          scores[t][half] = pick(WINDOW ? reached & (age < WINDOW) : reached, scores[t][half], -INFINITY);
        }
        top = at_least(top, scores[t][half]);
      }
      vf fade = exponential(best[half] - top);
      best[half] = top, totals[half] *= fade;
      for (int t = 0; t < KEYS; t++) totals[half] += scores[t][half] = exponential(scores[t][half] - top);
      for (int d = 0; d < PADDED_DIM; d++) sums[d][half] *= fade;
    }
    widen(a, at, TO_VALUES, KEYS, tile);
    for (int d = 0; d < PADDED_DIM; d += W / 2) multiply_panel(W / 2, &sums[d], (float *)tile + d, 1, PADDED_DIM, scores, KEYS);
  }
  for (int half = 0; half < 2; half++)
    for (int i = 0; i < VECTORS; i++) {
      UNROLL for (int d = 0; d < W; d++) square[d] = sums[i * W + d][half] * (kv_scale(a, 1) / at_least(totals[half], 1e-30f));
      transpose(square);
      for (long m = half * W; m < MIN((half + 1) * W, count); m++)
        store_some(DTYPE, a->out, ((row + m) * HEADS + head) * HEAD_DIM + i * W, HEAD_DIM - i * W, square[m % W] * gate(a, row + m, head, i));
    }
}

// PANEL rows of one head, a sequence at a time. Late tiles have the most keys, so they go first.
INLINE void prefill(const struct arguments *a) {
  long row = a->first_row + (CEIL_DIV(a->row_count - a->first_row, PANEL) - 1 - a->group_y) * PANEL;
  for (long end = MIN(row + PANEL, a->row_count), count; row < end; row += count) {
    for (count = 1; row + count < end; count++) {
      if ((field(a, row + count, POSITION) < 0) != (field(a, row, POSITION) < 0)) break;
      if (field(a, row + count, FIRST_PAGE) != field(a, row, FIRST_PAGE)) break;
    }
    attend_run(a, row, count, a->group_x);
  }
}
