/* The C extension as Python sees it. _host.pyi describes each function. Tables come as bytes, and are trusted. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include "dlpack.h"
#include "host.h"
#include "launch.h"

enum {
  SIZE_WORDS = sizeof(Size) / sizeof(i64),
  BYTES_WITH_THE_GIL = 64 << 10, /* Less is done in microseconds, and to get the GIL back can take milliseconds. */
};

#define TABLE(pointer) (const char**)&(pointer), &ignored

enum { DATA_PTR, DTYPE, SHAPE, IS_CPU, IS_CONTIGUOUS, IS_NEG, REQUIRES_GRAD, NAMES };
static const char* const spellings[NAMES] = {"data_ptr",      "dtype",  "shape",        "is_cpu",
                                             "is_contiguous", "is_neg", "requires_grad"};
static PyObject* names[NAMES];

static void* address_in(PyObject* number) { return (void*)(uintptr_t)PyLong_AsUnsignedLongLong(number); }

/* From what `measure` returned. The windows follow the sizes. */
static int parse_batch(PyObject* measures, void* result) {
  Batch* batch = result;
  PyObject* sizes;
  Py_ssize_t bytes, ignored;
  if (!PyArg_ParseTuple(measures, "Oy#y#y#", &sizes, (const char**)&batch->sequences, &bytes, TABLE(batch->inputs),
                        TABLE(batch->sizes)))
    return 0;
  batch->windows = (const Window*)(batch->sizes + bytes / (Py_ssize_t)sizeof(Ragged));
  batch->count = batch->sizes[0].total;
  return 1;
}

/* The addresses of a list of tensors, to be freed with PyMem_Free. */
static char** addresses_of(PyObject* tensors) {
  const Py_ssize_t count = PyList_Size(tensors);
  char** addresses = count < 0 ? NULL : PyMem_Malloc((size_t)count * sizeof *addresses);
  if (count >= 0 && !addresses) PyErr_NoMemory();
  for (Py_ssize_t at = 0; addresses && at < count; at++) {
    PyObject* number = PyObject_CallMethodObjArgs(PyList_GetItem(tensors, at), names[DATA_PTR], NULL);
    if (number) addresses[at] = address_in(number);
    else PyMem_Free(addresses), addresses = NULL;
    Py_XDECREF(number);
  }
  return addresses;
}

static PyObject* py_address(PyObject* module, PyObject* args) {
  const char* array;
  Py_ssize_t ignored;
  (void)module;
  return PyArg_ParseTuple(args, "y#", TABLE(array)) ? PyLong_FromVoidPtr((void*)array) : NULL;
}

static PyObject* py_all_below(PyObject* module, PyObject* args) {
  const u64* numbers; /* Negative ones look huge, so one comparison covers both ends. */
  Py_ssize_t bytes;
  unsigned long long limit;
  int below = 1;
  (void)module;
  if (!PyArg_ParseTuple(args, "y#K", (const char**)&numbers, &bytes, &limit)) return NULL;
  for (Py_ssize_t at = 0; at < bytes / (Py_ssize_t)sizeof *numbers; at++) below &= numbers[at] < limit;
  return PyBool_FromLong(below);
}

/* Takes over the reference to `found`, which may be null. */
static int is(PyObject* found, PyObject* wanted) {
  Py_XDECREF(found);
  return found == wanted;
}

/* What a tensor's length has come to after one more axis. */
static i64 with_axis(i64 length, i64 size, PyObject* shape, Py_ssize_t axis) {
  const i64 wanted = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
  return wanted < 0 ? size : size == wanted ? length : -1;
}

/* The size of the axis that `shape` has as -1, or 1 if it has none. -1 unless it is contiguous host memory of that
 * shape. */
static i64 length_by_attributes(PyObject* tensor, PyObject* shape, i64* address) {
  if (!is(PyObject_GetAttr(tensor, names[IS_CPU]), Py_True) ||
      !is(PyObject_CallMethodObjArgs(tensor, names[IS_CONTIGUOUS], NULL), Py_True))
    return -1;
  PyObject* own = PyObject_GetAttr(tensor, names[SHAPE]);
  i64 length = own && PyTuple_Size(own) == PyTuple_Size(shape) ? 1 : -1;
  for (Py_ssize_t axis = 0; length >= 0 && axis < PyTuple_Size(shape); axis++)
    length = with_axis(length, PyLong_AsLongLong(PyTuple_GetItem(own, axis)), shape, axis);
  Py_XDECREF(own);
  PyObject* number = length >= 0 ? PyObject_CallMethodObjArgs(tensor, names[DATA_PTR], NULL) : NULL;
  if (!number) return -1;
  *address = (i64)(uintptr_t)address_in(number);
  Py_DECREF(number);
  return length;
}

/* The same in one call, where torch has the table. */
static i64 length_by_dlpack(const DLPackExchange* exchange, PyObject* tensor, PyObject* shape, i64* address) {
  DLTensor own;
  if (exchange->describe(tensor, &own) || own.device_type != DL_CPU || own.rank != PyTuple_Size(shape)) return -1;
  i64 length = 1, elements = 1, is_contiguous = 1;
  for (Py_ssize_t axis = own.rank - 1; length >= 0 && axis >= 0; elements *= own.shape[axis--]) {
    is_contiguous &= own.shape[axis] == 1 || own.strides[axis] == elements;
    length = with_axis(length, own.shape[axis], shape, axis);
  }
  *address = own.data ? (i64)((uintptr_t)own.data + own.byte_offset) : 0;
  return is_contiguous || !elements ? length : -1;
}

/* Null unless the capsule holds a table that we can read. */
static const DLPackExchange* exchange_in(PyObject* capsule) {
  static const char name[] = "dlpack_exchange_api";
  const DLPackExchange* exchange = PyCapsule_IsValid(capsule, name) ? PyCapsule_GetPointer(capsule, name) : NULL;
  return exchange && exchange->major == 1 && exchange->describe ? exchange : NULL;
}

static PyObject* py_scan(PyObject* module, PyObject* args) {
  PyObject *tensors, *type, *dtype, *shape, *capsule;
  (void)module;
  if (!PyArg_ParseTuple(args, "O!OOO!O", &PyTuple_Type, &tensors, &type, &dtype, &PyTuple_Type, &shape, &capsule))
    return NULL;
  const DLPackExchange* exchange = exchange_in(capsule);
  const Py_ssize_t count = PyTuple_Size(tensors);
  PyObject* table = PyByteArray_FromStringAndSize(NULL, (2 * count + 1) * (Py_ssize_t)sizeof(i64));
  if (!table) return NULL;
  i64 *addresses = (i64*)PyByteArray_AsString(table), *offsets = addresses + count, length = offsets[0] = 0;
  for (Py_ssize_t at = 0; length >= 0 && at < count; at++) {
    PyObject* t = PyTuple_GetItem(tensors, at);
    const int plain = (PyObject*)Py_TYPE(t) == type && is(PyObject_GetAttr(t, names[DTYPE]), dtype) &&
                      is(PyObject_GetAttr(t, names[REQUIRES_GRAD]), Py_False) &&
                      is(PyObject_CallMethodObjArgs(t, names[IS_NEG], NULL), Py_False);
    length = !plain     ? -1
             : exchange ? length_by_dlpack(exchange, t, shape, addresses + at)
                        : length_by_attributes(t, shape, addresses + at);
    if (length > 0 && !addresses[at]) length = -1;
    offsets[at + 1] = offsets[at] + length;
  }
  if (length >= 0) return table;
  Py_DECREF(table);
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
  PyErr_Clear(); /* Sparse and nested tensors refuse some of those questions. */
  Py_RETURN_NONE;
}

static PyObject* py_measure(PyObject* module, PyObject* args) {
  const Ragged* sequences;
  const Inputs* inputs;
  const i64* indices;
  const Limits* limits = NULL;
  const u64* draws = NULL;
  const i64* pieces = NULL;
  Py_ssize_t sequence_count, count, ignored;
  (void)module;
  if (!PyArg_ParseTuple(args, "y#y#y#|y#y#y#", (const char**)&sequences, &sequence_count, TABLE(inputs),
                        (const char**)&indices, &count, TABLE(limits), TABLE(draws), TABLE(pieces)))
    return NULL;
  sequence_count /= (Py_ssize_t)sizeof(Ragged), count /= (Py_ssize_t)sizeof(i64);
  PyObject* table =
      PyBytes_FromStringAndSize(NULL, sequence_count * (Py_ssize_t)(sizeof(Size) + (size_t)count * sizeof(Window)));
  PyObject *numbers = table ? PyTuple_New(sequence_count * SIZE_WORDS) : NULL, *result = NULL;
  if (numbers) {
    Size* sizes = (Size*)PyBytes_AsString(table);
    measure(sequences, sequence_count, inputs, indices, count, limits, draws, pieces, sizes,
            (Window*)(sizes + sequence_count));
    for (Py_ssize_t at = 0; at < sequence_count * SIZE_WORDS; at++)
      PyTuple_SetItem(numbers, at, PyLong_FromLongLong(((const i64*)sizes)[at]));
    if (!PyErr_Occurred()) result = PyTuple_Pack(4, numbers, PyTuple_GetItem(args, 0), PyTuple_GetItem(args, 1), table);
  }
  Py_XDECREF(numbers);
  Py_XDECREF(table);
  return result;
}

static PyObject* py_draw(PyObject* module, PyObject* args) {
  enum { MOST_NUMBERS = 8 };
  PyObject* key;
  Py_ssize_t count, used = 0;
  u32 words[2 * MOST_NUMBERS];
  (void)module;
  if (!PyArg_ParseTuple(args, "O!n", &PyTuple_Type, &key, &count)) return NULL;
  if (PyTuple_Size(key) > MOST_NUMBERS) Py_RETURN_NONE;
  for (Py_ssize_t at = 0; at < PyTuple_Size(key); at++) {
    const u64 number = PyLong_AsUnsignedLongLong(PyTuple_GetItem(key, at));
    if (PyErr_Occurred()) return PyErr_Clear(), Py_NewRef(Py_None);
    words[used++] = (u32)number;
    if (number >> 32) words[used++] = (u32)(number >> 32);
  }
  PyObject* draws = PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(u64));
  if (draws) draw(words, used, (u64*)PyBytes_AsString(draws), count);
  return draws;
}

/* An `Allocation` in buffers.py. */
static PyObject* allocated(PyObject* allocation, PyObject* sizes) {
  PyObject *places = PyTuple_GetItem(allocation, 0), *shape = PyTuple_New(PyTuple_Size(places));
  double elements = 1;
  if (!shape) return NULL;
  for (Py_ssize_t axis = 0; axis < PyTuple_Size(places); axis++) {
    PyObject* size = PyTuple_GetItem(sizes, PyLong_AsSsize_t(PyTuple_GetItem(places, axis)));
    elements *= PyLong_AsDouble(size);
    PyTuple_SetItem(shape, axis, Py_NewRef(size));
  }
  const int is_large = elements >= PyFloat_AsDouble(PyTuple_GetItem(allocation, 3));
  PyObject* tensor = PyObject_Call(PyTuple_GetItem(allocation, 1 + is_large), shape, NULL);
  Py_DECREF(shape);
  return tensor;
}

static PyObject* py_allocate(PyObject* module, PyObject* const* args, Py_ssize_t count) {
  PyObject* tensors = count == 2 ? PyList_New(PyList_Size(args[0])) : PyErr_Format(PyExc_TypeError, "two arguments");
  (void)module;
  for (Py_ssize_t at = 0; tensors && at < PyList_Size(tensors); at++) {
    PyObject* tensor = allocated(PyList_GetItem(args[0], at), args[1]);
    if (tensor) PyList_SetItem(tensors, at, tensor);
    else Py_CLEAR(tensors);
  }
  return tensors;
}

static PyObject* py_gather(PyObject* module, PyObject* args) {
  Batch batch;
  const Job* jobs;
  Py_ssize_t count;
  PyObject* tensors;
  char** outs;
  int threads;
  (void)module;
  if (!PyArg_ParseTuple(args, "O&y#Oi", parse_batch, &batch, (const char**)&jobs, &count, &tensors, &threads) ||
      !(outs = addresses_of(tensors)))
    return NULL;
  const Gather gather = {&batch, jobs, outs, count / (Py_ssize_t)sizeof(Job), NULL};
  const i64 bytes = gathered_bytes(&gather);
  PyThreadState* released = bytes > BYTES_WITH_THE_GIL ? PyEval_SaveThread() : NULL;
  threads = run_in_slices(gather_slice, &gather, bytes, threads);
  if (released) PyEval_RestoreThread(released);
  PyMem_Free(outs);
  return PyLong_FromLong(threads);
}

static int parse_device_inputs(PyObject* tuple, void* result) {
  DeviceInputs* device = result;
  unsigned long long uploaded;
  Py_ssize_t ignored;
  if (!PyArg_ParseTuple(tuple, "y#y#K", TABLE(device->reach), TABLE(device->inputs), &uploaded)) return 0;
  device->uploaded = (const Inputs*)(uintptr_t)uploaded;
  return 1;
}

static PyObject* py_stage(PyObject* module, PyObject* args) {
  Batch batch;
  DeviceInputs device;
  const Job* jobs;
  Py_ssize_t count;
  unsigned long long staged = 0, buffer = 0;
  int threads = 1;
  (void)module;
  if (!PyArg_ParseTuple(args, "O&y#O&|KKi", parse_batch, &batch, (const char**)&jobs, &count, parse_device_inputs,
                        &device, &staged, &buffer, &threads))
    return NULL;
  device.staged = (char*)(uintptr_t)staged;
  PyThreadState* released = buffer ? PyEval_SaveThread() : NULL;
  const i64 bytes = stage(&batch, jobs, count / (Py_ssize_t)sizeof(Job), &device, (char*)(uintptr_t)buffer, threads);
  if (released) PyEval_RestoreThread(released);
  return PyLong_FromLongLong(bytes);
}

static PyObject* py_launch_gather(PyObject* module, PyObject* args) {
  Batch batch;
  DeviceInputs device;
  const Kernel* kernel;
  const Job* jobs;
  Py_ssize_t count, ignored;
  PyObject* tensors;
  unsigned long long stream, staged;
  char** outs;
  int status;
  (void)module;
  if (!PyArg_ParseTuple(args, "y#KO&y#OO&K", TABLE(kernel), &stream, parse_batch, &batch, (const char**)&jobs, &count,
                        &tensors, parse_device_inputs, &device, &staged) ||
      !(outs = addresses_of(tensors)))
    return NULL;
  device.staged = (char*)(uintptr_t)staged;
  Py_BEGIN_ALLOW_THREADS /* A launch waits if the GPU's queue is full. */
  status =
      launch_gather(kernel, (void*)(uintptr_t)stream, &batch, jobs, outs, count / (Py_ssize_t)sizeof(Job), &device);
  Py_END_ALLOW_THREADS
  PyMem_Free(outs);
  return PyLong_FromLong(status);
}

static PyObject* py_utterances(PyObject* module, PyObject* args) {
  const Features* features;
  const i64 *offsets, *lengths;
  const u64* draws;
  i64 bounds[3];
  Py_ssize_t bytes, ignored;
  (void)module;
  if (!PyArg_ParseTuple(args, "y#y#y#y#(LLL)", TABLE(features), (const char**)&offsets, &bytes, TABLE(lengths),
                        TABLE(draws), bounds, bounds + 1, bounds + 2))
    return NULL;
  const i64 masks = (i64)features->time_masks + features->freq_masks, count = bytes / (i64)sizeof(i64);
  const i64 each = (i64)sizeof(Utterance) + masks * (i64)sizeof(Span);
  PyObject* entries = PyBytes_FromStringAndSize(NULL, count * each);
  for (i64 b = 0; entries && b < count; b++) {
    Utterance* u = (Utterance*)(PyBytes_AsString(entries) + b * each);
    *u = (Utterance){offsets[b], (int)lengths[b], 0};
    draw_masks(features, u, draws + b * masks, draws + (count + b) * masks, bounds);
  }
  return entries;
}

/* From a tuple that begins with the kind, the header and the entries. `samples` is not 0. */
static int parse_stage(PyObject* tuple, i64 samples, Stage* stage) {
  char *header, *entries;
  Py_ssize_t header_bytes, bytes;
  if (PyBytes_AsStringAndSize(PyTuple_GetItem(tuple, 1), &header, &header_bytes) ||
      PyBytes_AsStringAndSize(PyTuple_GetItem(tuple, 2), &entries, &bytes))
    return 0;
  const int kind = (int)PyLong_AsLong(PyTuple_GetItem(tuple, 0));
  *stage = (Stage){.kind = kind, .entries = entries, .entry_bytes = bytes / samples};
  memcpy(&stage->header, header, (size_t)header_bytes);
  return 1;
}

static PyObject* py_run_stages(PyObject* module, PyObject* args) {
  PyObject *list, *tensors = NULL;
  Batch batch;
  const Job* jobs = NULL;
  Py_ssize_t job_bytes = 0;
  i64 samples, bytes;
  char** outs = NULL;
  int threads, portable, ok;
  (void)module;
  if (!PyArg_ParseTuple(args, "O!LLip|O&y#O", &PyList_Type, &list, &samples, &bytes, &threads, &portable, parse_batch,
                        &batch, (const char**)&jobs, &job_bytes, &tensors))
    return NULL;
  const Py_ssize_t count = PyList_Size(list);
  Stage* stages = PyMem_Malloc((size_t)count * sizeof *stages);
  if (!stages) return PyErr_NoMemory();
  ok = !tensors || (outs = addresses_of(tensors));
  for (Py_ssize_t at = 0; ok && at < count; at++) ok = parse_stage(PyList_GetItem(list, at), samples, stages + at);
  if (ok) {
    const Gather pending = {&batch, jobs, outs, job_bytes / (Py_ssize_t)sizeof(Job), NULL};
    const Stages all = {stages, count, samples, &pending, portable ? &portable_audio : widest_audio()};
    Py_BEGIN_ALLOW_THREADS
    ok = run_stages(&all, bytes, threads);
    Py_END_ALLOW_THREADS
    if (!ok) PyErr_NoMemory();
  }
  PyMem_Free(outs);
  PyMem_Free(stages);
  return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject* py_launch_stage(PyObject* module, PyObject* args) {
  PyObject* tuple;
  Stage stage;
  const Kernel* kernel;
  Py_ssize_t ignored;
  unsigned long long stream, uploaded;
  i64 samples, blocks;
  int status;
  (void)module;
  if (!PyArg_ParseTuple(args, "y#KO!LLK", TABLE(kernel), &stream, &PyTuple_Type, &tuple, &samples, &blocks,
                        &uploaded) ||
      !parse_stage(tuple, samples, &stage))
    return NULL;
  Py_BEGIN_ALLOW_THREADS
  status = launch_stage(kernel, (void*)(uintptr_t)stream, &stage, samples, blocks, (char*)(uintptr_t)uploaded);
  Py_END_ALLOW_THREADS
  return PyLong_FromLong(status);
}

static PyMethodDef methods[] = {
    {"address", py_address, METH_VARARGS, NULL},
    {"all_below", py_all_below, METH_VARARGS, NULL},
    {"scan", py_scan, METH_VARARGS, NULL},
    {"measure", py_measure, METH_VARARGS, NULL},
    {"draw", py_draw, METH_VARARGS, NULL},
    {"allocate", (PyCFunction)(void (*)(void))py_allocate, METH_FASTCALL, NULL},
    {"gather", py_gather, METH_VARARGS, NULL},
    {"stage", py_stage, METH_VARARGS, NULL},
    {"launch_gather", py_launch_gather, METH_VARARGS, NULL},
    {"utterances", py_utterances, METH_VARARGS, NULL},
    {"run_stages", py_run_stages, METH_VARARGS, NULL},
    {"launch_stage", py_launch_stage, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_host", NULL, 0, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__host(void) {
  for (int at = 0; at < NAMES; at++)
    if (!(names[at] = PyUnicode_InternFromString(spellings[at]))) return NULL;
  find_threads();
  PyObject* module = PyModule_Create(&definition);
  if (module && (PyModule_AddIntConstant(module, "ROOM_FOR_ENTRIES", sizeof((StageArgs*)0)->entries) ||
                 PyModule_AddIntConstant(module, "STAGE_THREADS", STAGE_THREADS) ||
                 PyModule_AddIntConstant(module, "HAS_AVX2", widest_audio() != &portable_audio)))
    Py_CLEAR(module);
  return module;
}
