// A rank of the benchmark that calls Open MPI. Package wire describes the messages.
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

static FILE *requests, *replies;
static int rank, size;

// The loaded call.
static void (*call)(void);
static char *in, *out;
static size_t in_bytes, out_bytes;
static int count, part, in_place;
static MPI_Datatype type;
static MPI_Op op;

#define WORLD MPI_COMM_WORLD
static void all_reduce(void) { MPI_Allreduce(MPI_IN_PLACE, out, count, type, op, WORLD); }
static void reduce(void) { MPI_Reduce(rank ? out : MPI_IN_PLACE, out, count, type, op, 0, WORLD); }
static void broadcast(void) { MPI_Bcast(out, count, type, 0, WORLD); }
static void all_gather(void) { MPI_Allgather(in, part, type, out, part, type, WORLD); }
static void gather(void) { MPI_Gather(in, part, type, out, part, type, 0, WORLD); }
static void scatter(void) { MPI_Scatter(in, part, type, out, part, type, 0, WORLD); }
static void reduce_scatter(void) { MPI_Reduce_scatter_block(in, out, part, type, op, WORLD); }
static void all_to_all(void) { MPI_Alltoall(in, part, type, out, part, type, WORLD); }
static void barrier(void) { MPI_Barrier(WORLD); }
static void send_recv(void) {
  if (rank % 2 == 0) MPI_Send(in, count, type, (rank + 1) % size, 0, WORLD);
  MPI_Recv(out, count, type, (rank + size - 1) % size, 0, WORLD, MPI_STATUS_IGNORE);
  if (rank % 2 == 1) MPI_Send(in, count, type, (rank + 1) % size, 0, WORLD);
}

static void need(int ok, const char* what) {
  if (ok) return;
  perror(what);
  MPI_Abort(WORLD, 1);
}

// Requests have no spaces and no key twice, so a search is all the parsing that they need.
#define HAS(line, key, text) (strstr(line, "\"" key "\":" text) != NULL)
#define NAMES(line, key, name) HAS(line, key, "\"" name "\"")
static long number_after(const char* line, const char* key) {
  return atol(strstr(line, key) + strlen(key));
}

static char* remap(char* old, size_t old_bytes, size_t bytes) {
  if (old) munmap(old, old_bytes + 1);
  char* memory = mmap(NULL, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  need(memory != MAP_FAILED, "mmap");
  return memory;
}

static void load(const char* line) {
  call = NULL;
#define OPERATION(name) \
  if (NAMES(line, "operation", #name)) call = name;
  OPERATION(all_reduce) OPERATION(reduce) OPERATION(broadcast) OPERATION(all_gather);
  OPERATION(gather) OPERATION(scatter) OPERATION(reduce_scatter) OPERATION(all_to_all);
  OPERATION(barrier) OPERATION(send_recv);
  // MPI can move 16-bit floats as integers, but cannot reduce them.
  type = NAMES(line, "dtype", "float32")   ? MPI_FLOAT
         : NAMES(line, "dtype", "float64") ? MPI_DOUBLE
         : NAMES(line, "dtype", "int8")    ? MPI_INT8_T
         : NAMES(line, "dtype", "int32")   ? MPI_INT32_T
         : NAMES(line, "dtype", "int64")   ? MPI_INT64_T
                                           : MPI_UINT16_T;
  if (type == MPI_UINT16_T && !NAMES(line, "reduce", "")) call = NULL;
  op = NAMES(line, "reduce", "sum")       ? MPI_SUM
       : NAMES(line, "reduce", "product") ? MPI_PROD
       : NAMES(line, "reduce", "min")     ? MPI_MIN
                                          : MPI_MAX;
  count = number_after(line, "\"output\":");
  part = number_after(line, "\"parts\":[");
  in_place = HAS(line, "in_place", "true");

  int width;
  MPI_Type_size(type, &width);
  size_t payload = number_after(line, "\"payload\":");
  in = remap(in, in_bytes, payload);
  out = remap(out, out_bytes, (size_t)count * width);
  in_bytes = payload;
  out_bytes = (size_t)count * width;
  if (fread(in, 1, in_bytes, requests) != in_bytes) return;
  fprintf(replies, "{\"unsupported\":%s}\n", call ? "false" : "true");
}

static long now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000L + now.tv_nsec;
}

static void run(const char* line) {
  long samples = number_after(line, "\"samples\":"), batch = number_after(line, "\"batch\":");
  long* marks = malloc((samples + 1) * sizeof(long));
  need(marks != NULL, "malloc");
  memset(marks, 0xff, (samples + 1) * sizeof(long));  // Page faults must not be timed.
  in_place ? memcpy(out, in, out_bytes) : memset(out, 0xa5, out_bytes);
  barrier();
  marks[0] = now_ns();
  for (long i = 1; i <= samples; i++) {
    for (long j = 0; j < batch; j++) call();
    marks[i] = now_ns();
  }
  barrier();
  fputs("{\"nanoseconds\":[", replies);
  for (long i = 0; i < samples; i++) fprintf(replies, i ? ",%ld" : "%ld", marks[i + 1] - marks[i]);
  fputs("]}\n", replies);
  free(marks);
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  signal(SIGPIPE, SIG_IGN);
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &size);
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  strncpy(address.sun_path, getenv("MOONCAKE_BENCH_SOCKET"), sizeof address.sun_path - 1);
  int fd = socket(AF_UNIX, SOCK_STREAM, 0);
  need(connect(fd, (struct sockaddr*)&address, sizeof address) == 0, "connect");
  requests = fdopen(fd, "r");
  replies = fdopen(dup(fd), "w");
  fprintf(replies, "{\"rank\":%d,\"pid\":%d,\"versions\":{\"Open MPI\":\"%d.%d.%d\"}}\n", rank,
          getpid(), OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION);

  char* line = NULL;
  size_t room = 0;
  while (fflush(replies) == 0 && getline(&line, &room, requests) > 0) {
    if (NAMES(line, "do", "load")) {
      load(line);
    } else if (NAMES(line, "do", "run")) {
      run(line);
    } else {
      fprintf(replies, "{\"payload\":%zu}\n", out_bytes);
      fwrite(out, 1, out_bytes, replies);
    }
  }
  MPI_Finalize();
  return 0;
}
