#include "tensor/storage.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/usage.h"
#include "tensor/preferred_sharding.h"
#include "tensor/undo.h"
#include "tensor/view.h"

// Up to this many patches are joined by updating the base, which can be done in place. More are concatenated,
// because a long chain of updates compiles slowly. The executor always updates.
enum { kMostUpdates = 8 };

// A new patch moves those after it, so a buffer that is filled row by row is joined now and then, unless that
// costs a compile.
enum { kMostPatches = 4096 };

// Seeds that tell the kinds of sites apart.
enum { kReadSite = 1, kWriteSite, kJoinSite };

lz_storage *lz_storage_new(lz_recording *recording, int64_t bytes) {
  lz_storage *storage = lz_alloc(sizeof(lz_storage));
  atomic_init(&storage->references, 1);
  storage->pending_index = -1;
  storage->recording = recording;
  storage->base.span.end = bytes;
  lz_usage_add_storage(recording->device, bytes);
  return storage;
}

// A step would free an array of which the graph is the last user.
static void count_stranded(lz_storage *storage, const lz_region *region, int own_owners) {
  if (region->kind == LZ_REGION_ARRAY && region->array->input && region->array->owners == own_owners)
    storage->recording->stranded_bytes += lz_type_bytes(&region->array->type);
}

// For contents that no pending value replaces.
static void discard(lz_storage *storage, lz_region *region) {
  count_stranded(storage, region, 1);
  lz_region_clear(region);
}

void lz_storage_destroy(lz_storage *storage) {
  lz_usage_add_storage(storage->recording->device, -storage->base.span.end);
  if (storage->pending_index >= 0) {
    lz_recording *recording = storage->recording;
    lz_storage *last = recording->storages.items[--recording->storages.count];
    recording->storages.items[storage->pending_index] = last;
    last->pending_index = storage->pending_index;
  }
  for (int i = 0; i < lz_storage_region_count(storage); i++) discard(storage, lz_storage_region(storage, i));
  for (int i = 0; i < storage->earlier.count; i++) count_stranded(storage, &storage->earlier.items[i], 0);
  lz_undo_release(&storage->earlier);
  free(storage->patches.items);
  free(storage->preferred);
  free(storage);
}

void lz_recording_drop_checks(lz_recording *recording) {
  recording->checks_before += recording->graph.checks.count;
  recording->graph.checks.count = 0;
}

void lz_recording_reset(lz_recording *recording) {
  for (int i = 0; i < recording->storages.count; i++) {
    recording->storages.items[i]->pending_index = -1;
    lz_undo_release(&recording->storages.items[i]->earlier);
  }
  lz_recording_drop_checks(recording);
  recording->storages.count = 0;
  recording->stranded_bytes = 0;
  recording->motion.step++;
  lz_graph_reset(&recording->graph);
}

static void replace(lz_storage *storage, lz_region *old, lz_region region) {
  if (storage->recording->is_partitioned) lz_storage_keep_sharding(storage);
  if (region.kind == LZ_REGION_PENDING) {
    lz_region_clear(old);
  } else {
    discard(storage, old);
  }
  *old = region;
  if (region.kind == LZ_REGION_PENDING && storage->pending_index < 0) {
    storage->pending_index = storage->recording->storages.count;
    LZ_PUSH(storage->recording->storages, storage);
  }
}

lz_storage *lz_storage_copy(lz_storage *storage) {
  lz_storage *copy = lz_storage_new(storage->recording, storage->base.span.end);
  for (int i = 0; i < storage->patches.count; i++) LZ_PUSH(copy->patches, (lz_region){0});
  for (int i = 0; i < lz_storage_region_count(storage); i++)
    replace(copy, lz_storage_region(copy, i), lz_region_share(lz_storage_region(storage, i)));
  copy->born_after = copy->written_after = storage->written_after;
  free(copy->preferred);
  copy->preferred = storage->preferred ? memcpy(lz_alloc(sizeof(lz_preferred_sharding)), storage->preferred,
                                                sizeof(lz_preferred_sharding))
                                       : NULL;
  return copy;
}

static void replace_contents(lz_storage *storage, lz_region *region, lz_value contents) {
  if (lz_graph_of(contents)->error) return;
  lz_region fresh = lz_region_of_value(region->span, contents, NULL);
  lz_undo_remember(storage, &fresh);
  replace(storage, region, fresh);
}

static void drop_patches(lz_storage *storage) {
  while (storage->patches.count) lz_region_clear(&storage->patches.items[--storage->patches.count]);
}

bool lz_storage_holds_only(lz_storage *storage, lz_dtype dtype) {
  for (int i = 0; i < lz_storage_region_count(storage); i++) {
    const lz_region *region = lz_storage_region(storage, i);
    if (region->kind != LZ_REGION_UNWRITTEN && region->dtype != dtype) return false;
  }
  return storage->base.span.end % lz_dtype_bytes(dtype) == 0;
}

// The one dtype of everything in the storage, or bytes.
static lz_dtype common_dtype(lz_storage *storage) {
  lz_dtype dtype = storage->patches.items[0].dtype;
  return lz_storage_holds_only(storage, dtype) ? dtype : LZ_U8;
}

// Just past the patches that follow each other from `first` without a gap. A few are left apart, so that two
// which touch by chance make no new program.
static int run_end(const lz_storage *storage, int first) {
  const lz_region *patches = storage->patches.items;
  int end = first + 1;
  while (storage->patches.count > kMostUpdates && end < storage->patches.count &&
         patches[end].span.start == patches[end - 1].span.end)
    end++;
  return end;
}

static lz_value run_contents(const lz_storage *storage, int first, int end, lz_dtype dtype) {
  lz_graph *graph = &storage->recording->graph;
  if (end == first + 1) return lz_region_contents(&storage->patches.items[first], graph, dtype);
  lz_value *parts = lz_arena_alloc(&graph->arena, (size_t)(end - first) * sizeof(lz_value));
  for (int i = first; i < end; i++)
    parts[i - first] = lz_flatten(lz_region_contents(&storage->patches.items[i], graph, dtype));
  return lz_concat(parts, end - first, 0);
}

static lz_value update_with_patches(lz_storage *storage, lz_value base, bool slides) {
  lz_dtype dtype = lz_dtype_of(base);
  for (int i = 0, end; i < storage->patches.count; i = end) {
    end = run_end(storage, i);
    lz_value contents = run_contents(storage, i, end, dtype);
    lz_shape shape = lz_shape_of(contents);
    int64_t strides[LZ_MAX_RANK];
    lz_contiguous_strides(&shape, strides);
    lz_tensor place = {NULL,       dtype,   shape.rank,
                       shape.dims, strides, storage->patches.items[i].span.start / lz_dtype_bytes(dtype)};
    if (lz_graph_of(base)->error) break;
    base = lz_view_write(base, &place, contents, slides);
  }
  return base;
}

// Whether the patches lie elsewhere than they did when this join was last made.
static bool patches_slide(lz_storage *storage, int *out_run_count) {
  uint64_t kind = lz_hash64_add(kJoinSite, (uint64_t)storage->base.span.end), places = 0;
  for (int i = 0; i < storage->patches.count; i++) {
    kind = lz_hash64_add(kind, (uint64_t)lz_span_bytes(storage->patches.items[i].span));
    places = lz_hash64_add(places, (uint64_t)storage->patches.items[i].span.start);
  }
  *out_run_count = 0;
  for (int i = 0; i < storage->patches.count; i = run_end(storage, i)) ++*out_run_count;
  return lz_slice_site_slides(lz_motion_visit(&storage->recording->motion, kind), (int64_t)places);
}

static lz_value concat_with_patches(lz_storage *storage, lz_value base) {
  lz_dtype dtype = lz_dtype_of(base);
  lz_value flat = lz_flatten(base),
           *parts = lz_alloc((2 * (size_t)storage->patches.count + 1) * sizeof(lz_value));
  int count = 0;
  int64_t done = 0, bytes = lz_dtype_bytes(dtype);
  for (int i = 0; i < storage->patches.count; i++) {
    const lz_region *patch = &storage->patches.items[i];
    if (patch->span.start / bytes > done)
      parts[count++] = lz_slice_along(flat, 0, done, patch->span.start / bytes - done);
    parts[count++] = lz_flatten(lz_region_contents(patch, lz_graph_of(base), dtype));
    done = patch->span.end / bytes;
  }
  if (done < lz_count(flat)) parts[count++] = lz_slice_along(flat, 0, done, lz_count(flat) - done);
  lz_value joined = lz_concat(parts, count, 0);
  free(parts);
  return joined;
}

static void join_patches(lz_storage *storage) {
  if (storage->patches.count == 0) return;
  lz_value base = lz_region_contents(&storage->base, &storage->recording->graph, common_dtype(storage));
  int run_count;
  bool slides = patches_slide(storage, &run_count);
  bool is_short = run_count <= kMostUpdates || !storage->recording->backend->compile_is_slow;
  bool updates = slides || (storage->base.kind >= LZ_REGION_PENDING && is_short);
  lz_value joined = updates ? update_with_patches(storage, base, slides) : concat_with_patches(storage, base);
  replace_contents(storage, &storage->base, joined);
  if (!storage->recording->graph.error) drop_patches(storage);
}

lz_patch_range lz_storage_patches_under(const lz_storage *storage, lz_span span) {
  int first = 0;
  for (int limit = storage->patches.count; first < limit;) {
    int middle = (first + limit) / 2;
    if (storage->patches.items[middle].span.end <= span.start) {
      first = middle + 1;
    } else {
      limit = middle;
    }
  }
  int end = first;
  while (end < storage->patches.count && storage->patches.items[end].span.start < span.end) end++;
  return (lz_patch_range){first, end};
}

// The one region that has the current value of all of `span`.
static lz_region *region_for(lz_storage *storage, lz_span span) {
  lz_patch_range under = lz_storage_patches_under(storage, span);
  if (under.first == under.end) return &storage->base;
  lz_region *patch = &storage->patches.items[under.first];
  if (lz_span_contains(patch->span, span)) return patch;
  join_patches(storage);
  return &storage->base;
}

static void drop_base_if_hidden(lz_storage *storage) {
  if (storage->patches.items[storage->patches.count - 1].span.end != storage->base.span.end) return;
  int64_t covered = 0;
  for (int i = 0; i < storage->patches.count && storage->patches.items[i].span.start == covered; i++) {
    covered = storage->patches.items[i].span.end;
  }
  if (covered == storage->base.span.end) lz_region_clear(&storage->base);
}

// Whether a dense write can become a region of its own, because it cuts through no patch.
static bool can_place(const lz_storage *storage, lz_span span) {
  lz_patch_range under = lz_storage_patches_under(storage, span);
  return under.first == under.end || (lz_span_contains(span, storage->patches.items[under.first].span) &&
                                      lz_span_contains(span, storage->patches.items[under.end - 1].span));
}

static void place(lz_storage *storage, lz_region region) {
  if (storage->patches.count >= kMostPatches && !storage->recording->backend->compile_is_slow)
    join_patches(storage);
  lz_undo_remember(storage, &region);
  if (lz_span_contains(region.span, storage->base.span)) {
    drop_patches(storage);
    replace(storage, &storage->base, region);
    return;
  }
  lz_patch_range under = lz_storage_patches_under(storage, region.span);
  if (under.end != under.first + 1) {
    LZ_RESERVE(storage->patches, storage->patches.count + 1);
    lz_region *patches = storage->patches.items;
    for (int i = under.first; i < under.end; i++) lz_region_clear(&patches[i]);
    memmove(&patches[under.first + 1], &patches[under.end],
            (size_t)(storage->patches.count - under.end) * sizeof(region));
    storage->patches.count += under.first + 1 - under.end;
    patches[under.first] = (lz_region){0};
  }
  replace(storage, &storage->patches.items[under.first], region);
  if (storage->base.kind != LZ_REGION_UNWRITTEN) drop_base_if_hidden(storage);
}

void lz_storage_set_bytes(lz_storage *storage, int64_t bytes) {
  lz_region *base = &storage->base;
  const int64_t added = bytes - base->span.end;
  if (!added) return;
  if (bytes == 0 || base->span.end == 0) {
    drop_patches(storage);
    discard(storage, base);
    lz_undo_release(&storage->earlier);
  }
  if (bytes < base->span.end || base->kind != LZ_REGION_UNWRITTEN) join_patches(storage);
  if (bytes < base->span.end && base->kind != LZ_REGION_UNWRITTEN) {
    lz_dtype dtype = bytes % lz_dtype_bytes(base->dtype) ? LZ_U8 : base->dtype;
    lz_value contents = lz_flatten(lz_region_contents(base, &storage->recording->graph, dtype));
    replace_contents(storage, base, lz_slice_along(contents, 0, 0, bytes / lz_dtype_bytes(dtype)));
  }
  if (storage->recording->graph.error) return;
  if (bytes > base->span.end && base->kind != LZ_REGION_UNWRITTEN) {
    LZ_PUSH(storage->patches, *base);
    *base = (lz_region){0};
  }
  base->span.end = bytes;
  lz_usage_add_storage(storage->recording->device, added);
}

lz_status lz_tensor_validate(const lz_tensor *tensor) {
  if (tensor->rank < 0 || tensor->rank > LZ_MAX_RANK) {
    return lz_status_create(LZ_INVALID_ARGUMENT,
                            "a tensor on the xla device can have at most %d dimensions, not %d", LZ_MAX_RANK,
                            tensor->rank);
  }
  if ((unsigned)tensor->dtype >= LZ_DTYPE_COUNT)
    return lz_status_create(LZ_INVALID_ARGUMENT, "unknown dtype");
  double needed = (double)tensor->offset + 1;  // A double, so that nothing overflows.
  bool is_empty = false, is_negative = tensor->offset < 0;
  for (int i = 0; i < tensor->rank; i++) {
    needed += (double)(tensor->sizes[i] - 1) * (double)tensor->strides[i];
    is_empty |= tensor->sizes[i] == 0;
    is_negative |= tensor->sizes[i] < 0 || tensor->strides[i] < 0;
  }
  if (is_negative)
    return lz_status_create(LZ_INVALID_ARGUMENT, "a tensor has a negative size, stride or offset");
  needed *= lz_dtype_bytes(tensor->dtype);
  if (is_empty || needed <= (double)tensor->storage->base.span.end) return NULL;
  return lz_status_create(LZ_INVALID_ARGUMENT,
                          "a tensor of shape %s needs %.0f bytes, but its storage has %" PRId64,
                          LZ_SHOW(lz_tensor_shape(tensor)), needed, tensor->storage->base.span.end);
}

static lz_value apply_lazy_bits(const lz_tensor *tensor, lz_value value) {
  if (tensor->conjugated) value = lz_conj(value);
  return tensor->negated ? lz_neg(value) : value;
}

// Whether the span is all of the storage, or exactly a patch.
static bool is_region(const lz_storage *storage, lz_span span) {
  if (lz_span_contains(span, storage->base.span)) return true;
  lz_patch_range under = lz_storage_patches_under(storage, span);
  if (under.end != under.first + 1) return false;
  lz_span patch = storage->patches.items[under.first].span;
  return patch.start == span.start && patch.end == span.end;
}

// The site of an access to part of a storage, if its offset keeps changing.
static const lz_slice_site *sliding_site(const lz_tensor *tensor, lz_span span, uint64_t seed) {
  if (is_region(tensor->storage, span)) return NULL;
  for (int i = 0; i < tensor->rank; i++) seed = lz_hash64_add(seed, (uint64_t)tensor->sizes[i]);
  lz_slice_site *site = lz_motion_visit(&tensor->storage->recording->motion,
                                        lz_motion_kind(seed, tensor, tensor->storage->base.span.end));
  return lz_slice_site_slides(site, tensor->offset) ? site : NULL;
}

lz_value lz_tensor_read(const lz_tensor *tensor) {
  lz_graph *graph = &tensor->storage->recording->graph;
  lz_span span = lz_tensor_span(tensor);
  if (lz_span_bytes(span) == 0) return lz_zeros(graph, tensor->dtype, lz_tensor_shape(tensor));
  if (graph->checks.count) lz_undo_inherit(tensor->storage);
  bool slides = sliding_site(tensor, span, kReadSite) != NULL;
  const lz_region *region = region_for(tensor->storage, span);
  return graph->error ? graph->failed_results
                      : apply_lazy_bits(tensor, lz_region_read(region, graph, tensor, slides));
}

static void write_raw(const lz_tensor *tensor, lz_span span, lz_value value) {
  lz_storage *storage = tensor->storage;
  if (lz_graph_of(value)->error) return;
  const lz_slice_site *site = sliding_site(tensor, span, kWriteSite);
  bool slides = site != NULL, is_contiguous = lz_tensor_is_contiguous(tensor);
  if ((is_contiguous || lz_tensor_is_dense(tensor)) && can_place(storage, span)) {
    if (!slides || site->ordinal >= kMostUpdates) {
      lz_shape order;
      if (!is_contiguous) order = lz_tensor_order(tensor);
      place(storage, lz_region_of_value(span, value, is_contiguous ? NULL : &order));
      return;
    }
    // Patches that a moving slice left behind would pile up, and be joined in ever new ways.
    join_patches(storage);
  }
  lz_region *region = region_for(storage, span);
  replace_contents(storage, region, lz_region_updated(region, tensor, value, slides));
}

void lz_tensor_write(const lz_tensor *tensor, lz_value value) {
  lz_span span = lz_tensor_span(tensor);
  if (lz_span_bytes(span) == 0) return;
  if (lz_graph_of(value)->checks.count) value = lz_undo_guard(tensor, value);
  write_raw(tensor, span, apply_lazy_bits(tensor, value));
}

void lz_tensor_write_array(const lz_tensor *tensor, lz_array *array) {
  lz_span span = lz_tensor_span(tensor);
  // Without touching the graph, so that a loader's thread leaves no trace in the step being recorded.
  tensor->storage->recording->motion.caller = NULL;
  if (lz_tensor_is_dense(tensor) && can_place(tensor->storage, span)) {
    if (lz_span_contains(span, tensor->storage->base.span))
      tensor->storage->born_after = tensor->storage->written_after = 0;
    place(tensor->storage, lz_region_of_array(span, tensor->dtype, array));
    return;
  }
  lz_value input = lz_convert(lz_graph_input(&tensor->storage->recording->graph, array), tensor->dtype);
  tensor->storage->recording->stranded_bytes += lz_type_bytes(&array->type);
  write_raw(tensor, span, lz_transpose(input, lz_permutation_inverse(lz_tensor_order(tensor))));
}

lz_storage *lz_tensor_stage(const lz_tensor *tensor) {
  lz_value value = lz_tensor_read(tensor);
  lz_storage *storage = lz_storage_new(tensor->storage->recording, lz_type_bytes(value->type));
  storage->born_after = storage->written_after = tensor->storage->born_after;
  replace_contents(storage, &storage->base, value);
  if (storage->base.kind == LZ_REGION_FILLED) {
    // A node that does nothing hides that it is one number, which no step would compute.
    lz_node_spec same = {LZ_RESHAPE, &value, 1, LZ_DECLARE(*value->type)};
    replace_contents(storage, &storage->base, lz_graph_add(lz_graph_of(value), &same));
  }
  return storage;
}

bool lz_tensor_is_slice(const lz_tensor *tensor) {
  int64_t bytes = lz_dtype_bytes(tensor->dtype);
  for (int i = 0; i < tensor->rank; i++) bytes *= tensor->strides[i] ? tensor->sizes[i] : 1;
  if (bytes >= tensor->storage->base.span.end) return false;
  lz_span span = lz_tensor_span(tensor);
  return bytes == 0 || bytes != lz_span_bytes(span) || !is_region(tensor->storage, span);
}

const lz_crop *lz_tensor_crop(const lz_tensor *tensor) {
  const lz_region *base = &tensor->storage->base;
  bool is_slice = base->crop && tensor->storage->patches.count == 0 && lz_region_is_as_written(base, tensor);
  return is_slice ? base->crop : NULL;
}

lz_value lz_tensor_read_uncropped(const lz_tensor *tensor) {
  lz_storage *storage = tensor->storage;
  return apply_lazy_bits(tensor, lz_region_uncropped(&storage->base, &storage->recording->graph));
}

void lz_tensor_write_cropped(const lz_tensor *tensor, lz_value whole, const lz_frame *frame, uint64_t site) {
  if (lz_graph_of(whole)->error) return;
  lz_storage *storage = tensor->storage;
  lz_shape order = lz_tensor_order(tensor);
  lz_region region = lz_region_of_value(storage->base.span, lz_undo_guard(tensor, whole), &order);
  if (region.kind != LZ_REGION_FILLED)
    region.crop = lz_crop_create(frame, lz_type_bytes(whole->type), &storage->recording->motion, site);
  place(storage, region);
}
