// Package memfd is anonymous shared memory, and the futex operations on it. Segments have no name
// in any file system, so nothing is left behind however a process ends.
package memfd

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Segment is one process's mapping of shared memory. Its pages cost nothing until they are touched.
type Segment []byte

// Create returns a zeroed segment, and the file by which other processes can map it.
func Create(size int) (Segment, *os.File, error) {
	fd, err := unix.MemfdCreate("mooncake", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, nil, fmt.Errorf("mooncake: creating shared memory: %w", err)
	}
	file := os.NewFile(uintptr(fd), "mooncake")
	var segment Segment
	if err = file.Truncate(int64(size)); err == nil {
		segment, err = Map(file, size)
	}
	if err != nil {
		_ = file.Close()
		return nil, nil, err
	}
	return segment, file, nil
}

// Map maps a segment of the given size. The mapping outlives the file and the process that made it.
func Map(file *os.File, size int) (Segment, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, fmt.Errorf("mooncake: mapping shared memory: %w", err)
	}
	if info.Size() != int64(size) {
		return nil, fmt.Errorf("mooncake: a peer's shared memory has %d bytes, and ours %d", info.Size(), size)
	}
	memory, err := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("mooncake: mapping %d bytes of shared memory (see vm.max_map_count): %w", size, err)
	}
	// A forked child, such as a data loader's worker, must not keep the memory alive.
	if err := unix.Madvise(memory, unix.MADV_DONTFORK); err != nil {
		Segment(memory).Unmap()
		return nil, fmt.Errorf("mooncake: hiding shared memory from forks: %w", err)
	}
	return memory, nil
}

// Unmap ends the mapping. A nil segment is left alone.
func (s Segment) Unmap() { _ = unix.Munmap(s) }
