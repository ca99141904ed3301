package rank

import (
	"bytes"
	"cmp"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Footprint is how much a process holds of each resource.
type Footprint map[string]int

// Slack is how much of each resource a process may gain without a leak. Go keeps every thread that it
// has once needed, with a stack and its mappings.
var Slack = Footprint{
	"descriptors": 2, "goroutines": 2, "threads": 4, "mappings": 16,
	"heap KiB": 128, "private KiB": 4 << 10, "shared KiB": 4 << 10, "own shared KiB": 1 << 10,
}

func measure() (Footprint, error) {
	// A pool keeps what it holds through one collection.
	runtime.GC()
	debug.FreeOSMemory()
	var heap runtime.MemStats
	runtime.ReadMemStats(&heap)
	status, errStatus := os.ReadFile("/proc/self/status")
	mappings, errMappings := os.ReadFile("/proc/self/maps")
	descriptors, errDescriptors := filepath.Glob("/proc/self/fd/*")
	field := func(name string) int {
		value, _ := strconv.Atoi(string(regexp.MustCompile(name + `:\s*(\d+)`).FindSubmatch(status)[1]))
		return value
	}
	if err := cmp.Or(errStatus, errMappings, errDescriptors); err != nil {
		return nil, err
	}
	return Footprint{
		"descriptors": len(descriptors), "goroutines": runtime.NumGoroutine(), "threads": field("Threads"),
		"mappings": bytes.Count(mappings, []byte("\n")), "heap KiB": int(heap.HeapAlloc >> 10),
		"private KiB": field("RssAnon"), "shared KiB": field("RssShmem"), "own shared KiB": ownArenaKiB(mappings, descriptors),
	}, nil
}

var memfdStart = regexp.MustCompile(`(?m)^(\w+)-(\w+) \S+ 0+ \S+ (\d+) +/memfd:mooncake`)

// ownArenaKiB returns the memory of the process's own arena, mapped or not. Of a peer's, it maps less of the start.
func ownArenaKiB(mappings []byte, descriptors []string) int {
	var longest, inode uint64
	for _, match := range memfdStart.FindAllStringSubmatch(string(mappings), -1) {
		from, _ := strconv.ParseUint(match[1], 16, 64)
		if to, _ := strconv.ParseUint(match[2], 16, 64); to-from > longest {
			longest = to - from
			inode, _ = strconv.ParseUint(match[3], 10, 64)
		}
	}
	for _, path := range descriptors {
		var file unix.Stat_t
		if target, _ := os.Readlink(path); strings.HasPrefix(target, "/memfd:") && unix.Stat(path, &file) == nil && file.Ino == inode {
			return int(file.Blocks / 2)
		}
	}
	panic("the process has no arena of its own")
}
