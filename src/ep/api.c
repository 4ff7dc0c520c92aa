#include "ep/api.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

const OrtApi *ort;
const OrtEpApi *ort_ep;
int ort_version;

// Asking for an API that the runtime lacks makes it print, so its version is read first. A process
// may hold two copies of the runtime, as with onnxruntime-genai. Those of one version take each
// other's objects, so the last one's API serves both.
OrtStatus *connect_api(const OrtApiBase *base) {
  const char *found = base->GetVersionString();
  char *rest, message[256];
  long major = strtol(found, &rest, 10), minor = *rest ? strtol(rest + 1, NULL, 10) : 0;
  int version = major == 1 ? (int)minor : INT_MAX;
  if (version < ORT_API_VERSION) {
    snprintf(message, sizeof message,
             "the MLX provider needs ONNX Runtime 1.%d or later, and this is %s", ORT_API_VERSION,
             found);
  } else if (ort && version != ort_version) {
    snprintf(message, sizeof message,
             "the MLX provider serves ONNX Runtime 1.%d in this process, and cannot also serve %s",
             ort_version, found);
  } else {
    ort_version = version;
    ort = base->GetApi(ORT_API_VERSION);
    ort_ep = ort->GetEpApi();
    return NULL;
  }
  return base->GetApi(1)->CreateStatus(ORT_FAIL, message);
}

Status from_ort(OrtStatus *status) {
  if (!status) return OK;
  Status ours = fail(STATUS_PLATFORM, "%s", ort->GetErrorMessage(status));
  ort->ReleaseStatus(status);
  return ours;
}

// Never ORT_EP_FAIL: Python answers that by quietly running the model again on the CPU.
OrtStatus *to_ort(Status status) {
  if (!status) return NULL;
  OrtErrorCode code = status->code == STATUS_INVALID ? ORT_INVALID_ARGUMENT : ORT_FAIL;
  OrtStatus *theirs = ort->CreateStatus(code, status->message);
  status_free(status);
  return theirs;
}

static void write_log(const void *sink, LogLevel level, const char *message) {
  static const OrtLoggingLevel levels[] = {ORT_LOGGING_LEVEL_VERBOSE, ORT_LOGGING_LEVEL_INFO,
                                           ORT_LOGGING_LEVEL_WARNING};
  status_free(ORT(Logger_LogMessage, sink, levels[level], message, "onnxruntime-ep-mlx", 0, "MLX"));
}

// ONNX Runtime numbers types as ONNX does, but it gained e8m0 after the 2-bit ones, not before.
DType dtype_from_ort(ONNXTensorElementDataType element) {
  switch ((int)element) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT2: return U2;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2: return I2;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2 + 1: return F8E8M0;
    default: return (DType)element;
  }
}

Logger logger_from_ort(const OrtLogger *logger) {
  return (Logger){logger ? write_log : NULL, logger};
}
