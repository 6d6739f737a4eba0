/* Compiles only if python/native/xla_api.h agrees with jaxlib's header, which is C++. */
#include <xla/ffi/api/c_api.h>

#define _Static_assert static_assert
#include "../c/declarations.h"
#include "native/xla_api.h"

#define SAME_VALUE(ours, theirs) static_assert((int)(ours) == (int)(theirs), #theirs)
SAME_VALUE(XLA_MAJOR, XLA_FFI_API_MAJOR);
static_assert(XLA_MINOR <= XLA_FFI_API_MINOR, "version");
SAME_VALUE(XLA_METADATA_EXTENSION, XLA_FFI_Extension_Metadata);
SAME_VALUE(XLA_STRING_ATTRIBUTE, XLA_FFI_AttrType_STRING);
SAME_VALUE(XLA_CAPTURABLE, XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE);
SAME_VALUE(XLA_INVALID_ARGUMENT, XLA_FFI_Error_Code_INVALID_ARGUMENT);
SAME_VALUE(XLA_UNIMPLEMENTED, XLA_FFI_Error_Code_UNIMPLEMENTED);
SAME_VALUE(XLA_INTERNAL, XLA_FFI_Error_Code_INTERNAL);

SAME_PLACE(xla_version, major, XLA_FFI_Api_Version, major_version);
SAME_PLACE(xla_version, minor, XLA_FFI_Api_Version, minor_version);
SAME_PLACE(xla_metadata, version, XLA_FFI_Metadata, api_version);
SAME_PLACE(xla_metadata, traits, XLA_FFI_Metadata, traits);
SAME_PLACE(xla_extension, type, XLA_FFI_Metadata_Extension, extension_base.type);
SAME_PLACE(xla_extension, metadata, XLA_FFI_Metadata_Extension, metadata);
SAME_PLACE(xla_new_error, message, XLA_FFI_Error_Create_Args, message);
SAME_PLACE(xla_new_error, code, XLA_FFI_Error_Create_Args, errc);
SAME_PLACE(xla_stream_query, context, XLA_FFI_Stream_Get_Args, ctx);
SAME_PLACE(xla_stream_query, stream, XLA_FFI_Stream_Get_Args, stream);
SAME_PLACE(xla_device_query, context, XLA_FFI_DeviceOrdinal_Get_Args, ctx);
SAME_PLACE(xla_device_query, index, XLA_FFI_DeviceOrdinal_Get_Args, device_ordinal);
SAME_PLACE(xla_api, new_error, XLA_FFI_Api, XLA_FFI_Error_Create);
SAME_PLACE(xla_api, stream, XLA_FFI_Api, XLA_FFI_Stream_Get);
SAME_PLACE(xla_api, device, XLA_FFI_Api, XLA_FFI_DeviceOrdinal_Get);
SAME_PLACE(xla_buffer, data, XLA_FFI_Buffer, data);
SAME_PLACE(xla_buffer, axes, XLA_FFI_Buffer, rank);
SAME_PLACE(xla_buffer, shape, XLA_FFI_Buffer, dims);
SAME_PLACE(xla_buffers, count, XLA_FFI_Args, size);
SAME_PLACE(xla_buffers, at, XLA_FFI_Args, args);
SAME_PLACE(xla_buffers, count, XLA_FFI_Rets, size);
SAME_PLACE(xla_buffers, at, XLA_FFI_Rets, rets);
SAME_PLACE(xla_bytes, data, XLA_FFI_ByteSpan, ptr);
SAME_PLACE(xla_bytes, size, XLA_FFI_ByteSpan, len);
SAME_PLACE(xla_attributes, count, XLA_FFI_Attrs, size);
SAME_PLACE(xla_attributes, kinds, XLA_FFI_Attrs, types);
SAME_PLACE(xla_attributes, at, XLA_FFI_Attrs, attrs);
SAME_PLACE(xla_frame, head.extension, XLA_FFI_CallFrame, extension_start);
SAME_PLACE(xla_frame, api, XLA_FFI_CallFrame, api);
SAME_PLACE(xla_frame, context, XLA_FFI_CallFrame, ctx);
SAME_PLACE(xla_frame, operands, XLA_FFI_CallFrame, args);
SAME_PLACE(xla_frame, results, XLA_FFI_CallFrame, rets);
SAME_PLACE(xla_frame, attributes, XLA_FFI_CallFrame, attrs);
