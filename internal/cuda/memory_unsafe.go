package cuda

import (
	"errors"
	"sync"
	"unsafe"
)

var (
	cuMemAlloc      = declare("cuMemAlloc_v2")
	cuMemFree       = declare("cuMemFree_v2")
	cuMemcpyAsync   = declare("cuMemcpyAsync")
	cuMemsetD8Async = declare("cuMemsetD8Async")
	cuMemHostAlloc  = declare("cuMemHostAlloc")
)

// Alloc returns the address of new device memory.
func (d *Device) Alloc(size int) (address uint64, err error) {
	err = d.call(cuMemAlloc, uintptr(unsafe.Pointer(&address)), uintptr(size))
	return address, err
}

// Free frees what Alloc returned. It may wait for every kernel on the device.
func (d *Device) Free(address uint64) error { return d.call(cuMemFree, uintptr(address)) }

// Copy enqueues a copy within device memory.
func (s Stream) Copy(to, from uint64, size int) error {
	return s.Device.enqueue(cuMemcpyAsync, uintptr(to), uintptr(from), uintptr(size), s.Handle)
}

// Fill enqueues setting each byte of a range.
func (s Stream) Fill(address uint64, value byte, size int) error {
	return s.Device.enqueue(cuMemsetD8Async, uintptr(address), uintptr(value), uintptr(size), s.Handle)
}

// Upload copies from the host after the stream's earlier work, and waits for that.
func (s Stream) Upload(to uint64, from []byte) error {
	return errors.Join(
		s.Device.call(cuMemcpyAsync, uintptr(to), uintptr(unsafe.Pointer(unsafe.SliceData(from))), uintptr(len(from)), s.Handle),
		s.Synchronize())
}

// Download copies to the host after the stream's earlier work, and waits for that.
func (s Stream) Download(to []byte, from uint64) error {
	// The driver holds a lock while a copy to pageable memory waits, which would stall other ranks' launches.
	return errors.Join(
		s.Synchronize(),
		s.Device.call(cuMemcpyAsync, uintptr(unsafe.Pointer(unsafe.SliceData(to))), uintptr(from), uintptr(len(to)), s.Handle),
		s.Synchronize())
}

// Store uploads one value, which must hold no Go pointers.
func Store[T any](s Stream, to uint64, value *T) error {
	return s.Upload(to, unsafe.Slice((*byte)(unsafe.Pointer(value)), unsafe.Sizeof(*value)))
}

// PinnedBytes is the size of a block of pinned memory.
const PinnedBytes = 64 << 10

// pinnedPool never returns memory to the driver, because that waits for every kernel on the device.
type pinnedPool struct {
	sync.Mutex
	free [][]byte
}

// Pin returns a zeroed block of host memory, and the address at which kernels reach it.
func (d *Device) Pin() (block []byte, address uint64, err error) {
	pool := &d.pinned
	pool.Lock()
	defer pool.Unlock()
	if len(pool.free) == 0 {
		const blocks, portableAndMapped = 16, 3
		var slab *[blocks][PinnedBytes]byte
		if err := d.call(cuMemHostAlloc, uintptr(unsafe.Pointer(&slab)), blocks*PinnedBytes, portableAndMapped); err != nil {
			return nil, 0, err
		}
		for i := range slab {
			pool.free = append(pool.free, slab[i][:])
		}
	}
	block, pool.free = pool.free[0], pool.free[1:]
	clear(block)
	return block, uint64(uintptr(unsafe.Pointer(&block[0]))), nil
}

// Unpin gives a block back. No kernel may still use it.
func (d *Device) Unpin(block []byte) {
	d.pinned.Lock()
	defer d.pinned.Unlock()
	d.pinned.free = append(d.pinned.free, block)
}
