#ifndef TILEWRIGHT_TENSOR
#define TILEWRIGHT_TENSOR

/* Element types. */
enum {
  TW_BOOL,
  TW_UINT8,
  TW_INT8,
  TW_INT16,
  TW_INT32,
  TW_INT64,
  TW_FLOAT16,
  TW_BFLOAT16,
  TW_FLOAT32,
  TW_FLOAT64
};

/* Memory that the caller owns, seen as a strided array. Strides count elements. */
typedef struct tw_tensor {
  void* data;
  int dtype;
  int rank;
  int64_t shape[8];
  int64_t strides[8];
} tw_tensor;

/* A row-major tensor. */
static inline tw_tensor tw_dense(void* data, int dtype, int rank, const int64_t* shape) {
  tw_tensor tensor = {data, dtype, rank, {0}, {0}};
  uint64_t stride = 1;
  for (int axis = rank <= 8 ? rank - 1 : -1; axis >= 0; --axis) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = (int64_t)stride;
    stride *= (uint64_t)shape[axis];
  }
  return tensor;
}

#endif
