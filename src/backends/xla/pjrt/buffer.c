#include "backends/xla/pjrt/api.h"

#define BUFFER_TYPE(name, bytes, kind, torch_name, hlo_name, pjrt_name) PJRT_Buffer_Type_##pjrt_name,
static const PJRT_Buffer_Type kBufferTypes[LZ_DTYPE_COUNT] = {LZ_DTYPES(BUFFER_TYPE)};

lz_status lz_buffer_upload(lz_client *client, int device, const lz_type *type, const void *data,
                           lz_pjrt_buffer **out_buffer) {
  LZ_PJRT_ARGS(PJRT_Client_BufferFromHostBuffer_Args, upload);
  upload->client = client->handle;
  upload->device = client->devices[device];
  upload->data = data;
  upload->type = kBufferTypes[type->dtype];
  upload->dims = type->shape.dims;
  upload->num_dims = (size_t)type->shape.rank;
  upload->host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall;
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_Client_BufferFromHostBuffer, upload));
  lz_status status = lz_event_consume(client, upload->done_with_host_buffer);
  if (status) lz_buffer_release(client, upload->buffer);
  *out_buffer = status ? NULL : upload->buffer;
  return status;
}

static void forget_memory(void *address, void *context) {
  (void)address;
  (void)context;
}

static lz_status require_row_major_memory(const lz_client *client) {
  return lz_client_is_tpu(client) ? lz_status_create(LZ_UNIMPLEMENTED, "a TPU keeps its arrays in tiles")
                                  : NULL;
}

lz_status lz_buffer_view(lz_client *client, int device, const lz_type *type, const void *address,
                         lz_pjrt_buffer **out_buffer) {
  LZ_TRY(require_row_major_memory(client));
  LZ_PJRT_ARGS(PJRT_Client_CreateViewOfDeviceBuffer_Args, view);
  view->client = client->handle;
  view->device = client->devices[device];
  view->device_buffer_ptr = (void *)address;
  view->element_type = kBufferTypes[type->dtype];
  view->dims = type->shape.dims;
  view->num_dims = (size_t)type->shape.rank;
  view->on_delete_callback = forget_memory;
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_Client_CreateViewOfDeviceBuffer, view));
  *out_buffer = view->buffer;
  return NULL;
}

lz_status lz_buffer_address(lz_client *client, lz_pjrt_buffer *buffer, const void **out_address) {
  LZ_TRY(require_row_major_memory(client));
  LZ_PJRT_ARGS(PJRT_Buffer_ReadyEvent_Args, ready);
  LZ_PJRT_ARGS(PJRT_Buffer_OpaqueDeviceMemoryDataPointer_Args, pointer);
  ready->buffer = pointer->buffer = buffer;
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_Buffer_ReadyEvent, ready));
  LZ_TRY(lz_event_consume(client, ready->event));
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_Buffer_OpaqueDeviceMemoryDataPointer, pointer));
  *out_address = pointer->device_memory_ptr;
  return NULL;
}

lz_status lz_buffer_copy_to(lz_client *client, lz_pjrt_buffer *buffer, int device,
                            lz_pjrt_buffer **out_copy) {
  LZ_PJRT_ARGS(PJRT_Buffer_CopyToDevice_Args, copy);
  copy->buffer = buffer;
  copy->dst_device = client->devices[device];
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_Buffer_CopyToDevice, copy));
  *out_copy = copy->dst_buffer;
  return NULL;
}

lz_status lz_buffer_download(lz_client *client, lz_pjrt_buffer *buffer, const lz_type *type, void *out_data) {
  // With no layout given, the data would come in whatever order the device keeps it.
  int64_t minor_to_major[LZ_MAX_RANK];
  for (int i = 0; i < type->shape.rank; i++) minor_to_major[i] = type->shape.rank - 1 - i;
  LZ_PJRT_ARGS(PJRT_Buffer_MemoryLayout, row_major);
  row_major->type = PJRT_Buffer_MemoryLayout_Type_Tiled;
  row_major->tiled.struct_size = PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE;
  row_major->tiled.minor_to_major = minor_to_major;
  row_major->tiled.minor_to_major_size = (size_t)type->shape.rank;

  LZ_PJRT_ARGS(PJRT_Buffer_ToHostBuffer_Args, download);
  download->src = buffer;
  download->host_layout = row_major;
  download->dst = out_data;
  download->dst_size = (size_t)lz_type_bytes(type);
  LZ_TRY(LZ_PJRT_CALL(client, PJRT_Buffer_ToHostBuffer, download));
  return lz_event_consume(client, download->event);
}

const void *lz_buffer_host_data(lz_client *client, lz_pjrt_buffer *buffer) {
  if (!lz_client_is_cpu(client)) return NULL;
  LZ_PJRT_ARGS(PJRT_Buffer_OpaqueDeviceMemoryDataPointer_Args, pointer);
  pointer->buffer = buffer;
  lz_status_release(LZ_PJRT_CALL(client, PJRT_Buffer_OpaqueDeviceMemoryDataPointer, pointer));
  return pointer->device_memory_ptr;
}

bool lz_buffer_is_emptied(lz_client *client, lz_pjrt_buffer *buffer) {
  LZ_PJRT_ARGS(PJRT_Buffer_IsDeleted_Args, query);
  query->buffer = buffer;
  lz_status_release(LZ_PJRT_CALL(client, PJRT_Buffer_IsDeleted, query));
  return query->is_deleted;
}

void lz_buffer_release(lz_client *client, lz_pjrt_buffer *buffer) {
  if (!buffer) return;
  LZ_PJRT_ARGS(PJRT_Buffer_Destroy_Args, destroy);
  destroy->buffer = buffer;
  lz_status_release(LZ_PJRT_CALL(client, PJRT_Buffer_Destroy, destroy));
}
