// Runs ONNX Runtime's sample sigmoid.onnx on the provider, through ONNX Runtime's C API alone.
//
//   cc run.c -I ONNXRUNTIME/include -L ONNXRUNTIME/lib -lonnxruntime -o run
//   ./run PATH/libonnxruntime_mlx_ep.so sigmoid.onnx
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PROVIDER "MLXExecutionProvider"

static const OrtApi *ort;

static void check(OrtStatus *status) {
  if (!status) return;
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(1);
}

// Options go in two lists of strings, in place of the NULLs.
static void add_provider(OrtEnv *env, OrtSessionOptions *options) {
  const OrtEpDevice *const *devices;
  size_t count, i = 0;
  check(ort->GetEpDevices(env, &devices, &count));
  while (i < count && strcmp(ort->EpDevice_EpName(devices[i]), PROVIDER) != 0) i++;
  check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, devices + i, i < count, NULL,
                                                      NULL, 0));
}

static void run(OrtSession *session) {
  OrtAllocator *allocator;
  OrtValue *x, *y = NULL;
  float *data;
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  check(ort->CreateTensorAsOrtValue(allocator, (int64_t[]){3, 4, 5}, 3,
                                    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &x));
  check(ort->GetTensorMutableData(x, (void **)&data));
  for (int i = 0; i < 3 * 4 * 5; i++) data[i] = 1;
  check(ort->Run(session, NULL, (const char *[]){"x"}, (const OrtValue *[]){x}, 1,
                 (const char *[]){"y"}, 1, &y));
  check(ort->GetTensorMutableData(y, (void **)&data));
  printf("sigmoid(1) = %.4f\n", data[0]);
  ort->ReleaseValue(x);
  ort->ReleaseValue(y);
}

int main(int count, char **arguments) {
  if (count != 3) {
    fprintf(stderr, "usage: %s LIBRARY sigmoid.onnx\n", arguments[0]);
    return 2;
  }
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  OrtEnv *env;
  OrtSessionOptions *options;
  OrtSession *session;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "example", &env));
  check(ort->RegisterExecutionProviderLibrary(env, PROVIDER, arguments[1]));
  check(ort->CreateSessionOptions(&options));
  add_provider(env, options);
  check(ort->CreateSession(env, arguments[2], options, &session));
  run(session);
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(env);
  return 0;
}
