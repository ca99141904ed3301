package verbs

import (
	"fmt"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/mooncake-go/mooncake/internal/forks"
)

// A child that had any descriptor or mapping of a device would keep its dead parent's queue pairs
// answering, and its pages pinned.

func shun(descriptors ...int32) {
	for _, fd := range descriptors {
		forks.ShunDescriptor(int(fd))
	}
}

func unshun(descriptors ...int32) {
	for _, fd := range descriptors {
		forks.Forget(int(fd))
	}
}

// mappings keeps a driver from unmapping what HideMappings has found, and other memory from taking its place.
var mappings sync.RWMutex

// HideMappings hides from forks the queues and doorbells that drivers have mapped so far. It follows the
// making of a batch of completion queues and queue pairs, since it reads all of the process's mappings.
func HideMappings() {
	mappings.Lock()
	defer mappings.Unlock()
	listing, _ := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(listing)) {
		if strings.Contains(line, " /dev/infiniband/uverbs") {
			var from, to uintptr
			if _, err := fmt.Sscanf(line, "%x-%x", &from, &to); err == nil {
				hide(from, to)
			}
		}
	}
}

// destroy calls a function that may unmap a driver's memory.
func (f *function) destroy(object uintptr) {
	mappings.RLock()
	defer mappings.RUnlock()
	_ = f.call(object)
}

func hide(from, to uintptr) {
	from -= from % uintptr(os.Getpagesize())
	_, _, _ = unix.Syscall(unix.SYS_MADVISE, from, to-from, unix.MADV_DONTFORK)
}
