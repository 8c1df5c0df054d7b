/* From a batch's indices to each sequence's windows and padded size. measuring.py does the same in numpy. */
#include "host.h"

static i64 part_of(const Inputs* inputs, i64 index) {
  const i64* first = inputs->firsts;
  for (i64 n = inputs->parts; n > 1; n -= n / 2) first += first[n / 2] <= index ? n / 2 : 0;
  return first - inputs->firsts;
}

static i64 padded(const Ragged* sequence, i64 longest, i64 fixed) {
  if (fixed) return fixed > longest ? fixed : longest;
  return sequence->pad_to ? sequence->pad_to : divided_up(longest, sequence->multiple) * sequence->multiple;
}

/* Places the samples in order, and returns the number of rows. A row's last sample spans its padding too. */
static i64 lay_in_rows(Window* w, i64 count, i64 width, Limits limit) {
  i64 rows = 0, used = 0, paddings = 0;
  for (i64 b = 0; b < count; b++) {
    const int begins_row = !b || !limit.bounds || used + w[b].length > width || count - b <= limit.rows - rows;
    if (begins_row && b) w[b - 1].span += width - used, paddings += used < width;
    if (begins_row) rows++, used = 0;
    w[b].place = (rows - 1) * width + used, w[b].span = w[b].length;
    w[b].segment = begins_row ? 1 : w[b - 1].segment + 1, w[b].slot = b + paddings + 1;
    used += w[b].length;
  }
  if (count) w[count - 1].span += width - used;
  return rows;
}

static void count_pieces(const Window* w, i64 count, Size* size) {
  for (i64 b = 0; b < count; b++) {
    const i64 padding = w[b].span - w[b].length, longer = padding > w[b].length ? padding : w[b].length;
    size->pieces += 1 + (padding > 0);
    size->longest = longer > size->longest ? longer : size->longest;
  }
}

void measure(const Ragged* sequences, i64 sequence_count, const Inputs* inputs, const i64* indices, i64 count,
             const Limits* limits, const u64* draws, const i64* pieces, Size* sizes, Window* windows) {
  const Window* whole = windows;
  for (i64 b = 0; b < count; b++) {
    const i64 part = part_of(inputs, indices[b]);
    windows[b] = (Window){part, indices[b] - inputs->firsts[part], 0, 1, 1, 0, 1, 0, b, 0, 0, 0, 0};
  }
  sizes[0] = (Size){0, 1, 1, count, count, count + 1, 0, 0};

  for (i64 s = 1; s < sequence_count; s++) {
    const Ragged* sequence = sequences + s;
    const Source* sources = sources_of(inputs, sequence->column);
    const Limits limit = limits ? limits[s] : (Limits){0, 0, 0, 0, 0};
    const Window* leader = windows + sequence->leader * count;
    Window* w = windows + s * count;
    i64 longest = limit.crop > 0 ? limit.crop : 0, tallest = 0, total = 0;
    for (i64 b = 0; b < count; b++) {
      const Source* source = sources + whole[b].part;
      w[b].part = whole[b].part;
      find_window(w + b, source->offsets, source->sizes, whole[b].start, sequence->between);
      w[b].skip = 0, w[b].length = w[b].extent;
      if (limit.crop == GIVEN_PIECES) {
        w[b].skip = least(pieces[b], w[b].extent);
        w[b].length = least(pieces[count + b], w[b].extent - w[b].skip);
      } else if (limit.crop) {
        w[b].length = least(w[b].extent, limit.crop);
        w[b].skip = (i64)((double)(*draws++ >> 11) * (1.0 / (1ull << 53)) * (double)(w[b].extent - w[b].length + 1));
      }
      longest = w[b].length > longest ? w[b].length : longest;
      tallest = w[b].rows > tallest ? w[b].rows : tallest;
    }
    tallest = sources->sizes ? padded(sequence, tallest / sequence->between, limit.tallest) : 1;
    const i64 width =
        sequence->leader == s ? padded(sequence, longest, limit.width) : sizes[sequence->leader].width * sequence->rate;
    for (i64 b = 0; b < count; b++) {
      w[b].skip = least(leader[b].skip * sequence->rate, w[b].extent);
      place_window(w + b, leader[b].length * sequence->rate, (int)sequence->left, width, tallest * sequence->between);
      w[b].position = total;
      total += w[b].length;
    }
    sizes[s] = (Size){limit.crop, tallest, width, total, count, limit.bounds ? limit.bounds : 2 * count + 1, 0, 0};
    if (!sequence->in_rows) continue;
    sizes[s].rows = sequence->leader == s ? lay_in_rows(w, count, width, limit) : sizes[sequence->leader].rows;
    for (i64 b = 0; sequence->leader != s && b < count; b++) {
      w[b].place = leader[b].place * sequence->rate, w[b].span = leader[b].span * sequence->rate;
      w[b].segment = w[b].slot = 0;
    }
    count_pieces(w, count, sizes + s);
  }
}
