// Any expression of views, gathers and elementwise nodes: a group of lanes for each thread.
extern "C" __global__ void map(const Args a) {
  start_next();
  const Index group = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  await_inputs();
  if (group < GROUPS) compute(a, group);
}
