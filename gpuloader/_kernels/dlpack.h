/* As much of version 1 of DLPack's binary interface as it takes to ask where a tensor lies. */
#pragma once
#include <stdint.h>

enum { DL_CPU = 1 };

typedef struct {
  void* data;
  int32_t device_type, device_index, rank;
  uint32_t dtype;
  const int64_t *shape, *strides; /* They are the tensor's own. Strides count elements. */
  uint64_t byte_offset;
} DLTensor;

typedef struct {
  uint32_t major, minor;
  void *earlier_version, *allocate, *export_tensor, *import_tensor;
  int (*describe)(void* tensor, DLTensor* out); /* Zero, or else it has raised. A framework may leave it null. */
} DLPackExchange;
