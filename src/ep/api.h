// ONNX Runtime's API, and the passage of errors and log messages to and from it.
#pragma once

#include <onnxruntime_c_api.h>

#include "base/arena.h"
#include "base/dtype.h"
#include "base/log.h"

#define VENDOR "onnxruntime-mlx"
enum { VENDOR_ID = 0x106B };

// Set by connect_api, when the library is registered.
extern const OrtApi *ort;
extern const OrtEpApi *ort_ep;
extern int ort_version;  // 26 for 1.26

OrtStatus *connect_api(const OrtApiBase *base);

// Both consume their argument.
MUST_USE Status from_ort(OrtStatus *status);
OrtStatus *to_ort(Status status);

#define ORT(name, ...) from_ort(ort->name(__VA_ARGS__))

DType dtype_from_ort(ONNXTensorElementDataType element);
Logger logger_from_ort(const OrtLogger *logger);
