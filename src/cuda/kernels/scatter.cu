// Writes each element of the updates to its row.
extern "C" __global__ void scatter(const Args a) {
  const Index at = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  await_inputs();
  if (at >= SIZE) return;
  i64 row[1];
  Wide<T> update[1];
  read_index(a, at / WIDTH, row);
  read_update(a, at, update);
  OUTPUT[Index(row[0]) * WIDTH + at % WIDTH] = convert<T>(update[0]);
}
