package main

/*
#include <pthread.h>
#include <stdint.h>
#include <sys/stat.h>
#include <unistd.h>

static const uint64_t* identities;
static int descriptors;

static void close_listed(void) {
  struct stat status;
  for (int fd = 0; fd < descriptors; ++fd)
    if (identities[fd] && !fstat(fd, &status) && identities[fd] == ((uint64_t)status.st_dev << 32 ^ status.st_ino)) close(fd);
}

static void close_in_children(uintptr_t list, int count) {
  identities = (const uint64_t*)list;
  descriptors = count;
  pthread_atfork(NULL, NULL, close_listed);
}
*/
import "C"

import (
	"unsafe"

	"github.com/mooncake-go/mooncake/internal/forks"
)

// No Go code can run in a forked child.
func init() {
	C.close_in_children(C.uintptr_t(uintptr(unsafe.Pointer(&forks.Identities))), C.int(len(forks.Identities)))
}
