// How far a tensor reaches from zero, on either side.
extern "C" __global__ void reach(const Args a) {
  start_next();
  const Index group = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  await_inputs();
  if (group < GROUPS) note_reach(REACHES, load<LANES>(INPUT, group), GROUPS * LANES);
}
