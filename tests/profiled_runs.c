// Profiles single runs of ONNX Runtime's sigmoid.onnx on two threads, which Python cannot ask for.
// Its arguments are our library, the model, and a folder for the profiles.
#include <onnxruntime_c_api.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { RUNS = 40 };

static const OrtApi *ort;
static OrtSession *session;
static const char *folder;

static void check(OrtStatus *status) {
  if (!status) return;
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(1);
}

static void *run_and_profile(void *name) {
  float data[3][4][5] = {0};
  OrtAllocator *allocator;
  OrtValue *x;
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  check(ort->CreateTensorWithDataAsOrtValue(allocator->Info(allocator), data, sizeof data,
                                            (int64_t[]){3, 4, 5}, 3,
                                            ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &x));
  for (int i = 0; i < RUNS; i++) {
    char prefix[4096];
    OrtRunOptions *options;
    OrtValue *y = NULL;
    snprintf(prefix, sizeof prefix, "%s/%s%d", folder, (const char *)name, i);
    check(ort->CreateRunOptions(&options));
    check(ort->RunOptionsEnableProfiling(options, prefix));
    check(ort->Run(session, options, (const char *[]){"x"}, (const OrtValue *[]){x}, 1,
                   (const char *[]){"y"}, 1, &y));
    ort->ReleaseValue(y);
    ort->ReleaseRunOptions(options);
  }
  ort->ReleaseValue(x);
  return NULL;
}

int main(int count, char **arguments) {
  if (count != 4) return 2;
  folder = arguments[3];
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  OrtEnv *env;
  OrtSessionOptions *options;
  const OrtEpDevice *const *devices;
  size_t device_count;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "test", &env));
  check(ort->RegisterExecutionProviderLibrary(env, "ours", arguments[1]));
  check(ort->GetEpDevices(env, &devices, &device_count));
  check(ort->CreateSessionOptions(&options));
  check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, &devices[device_count - 1], 1,
                                                      NULL, NULL, 0));
  check(ort->CreateSession(env, arguments[2], options, &session));
  pthread_t other;
  pthread_create(&other, NULL, run_and_profile, "b");
  run_and_profile("a");
  pthread_join(other, NULL);
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(env);
  return 0;
}
