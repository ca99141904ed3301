package cuda

import (
	"runtime"
	"unsafe"
)

var (
	cuModuleLoadData    = declare("cuModuleLoadData")
	cuModuleGetFunction = declare("cuModuleGetFunction")
	cuLaunchKernel      = declare("cuLaunchKernel")
	cuCtxSynchronize    = declare("cuCtxSynchronize")
)

// Module is a loaded fatbin. It stays loaded until the process ends.
type Module struct {
	device *Device
	handle uintptr
}

// Kernel is a function of a module that takes one struct by value.
type Kernel struct{ handle uintptr }

// Load loads a fatbin.
func (d *Device) Load(image []byte) (Module, error) {
	m := Module{device: d}
	err := d.call(cuModuleLoadData, uintptr(unsafe.Pointer(&m.handle)), uintptr(unsafe.Pointer(&image[0])))
	return m, err
}

// Kernel finds an extern "C" kernel. That may wait for running kernels, so do it before any launch.
func (m Module) Kernel(name string) (Kernel, error) {
	var k Kernel
	terminated := append([]byte(name), 0)
	err := m.device.call(cuModuleGetFunction, uintptr(unsafe.Pointer(&k.handle)), m.handle, uintptr(unsafe.Pointer(&terminated[0])))
	return k, err
}

// Grid is the shape of a launch.
type Grid struct{ Blocks, Threads int }

// Launch enqueues a kernel with a copy of args, which must hold no Go pointers.
func Launch[T any](s Stream, k Kernel, grid Grid, args *T) error {
	parameters := [1]*T{args}
	defer runtime.KeepAlive(args)
	return s.Device.enqueue(cuLaunchKernel, k.handle, uintptr(grid.Blocks), 1, 1, uintptr(grid.Threads), 1, 1,
		0, s.Handle, uintptr(unsafe.Pointer(&parameters)), 0)
}

// Synchronize blocks until all of this process's work on the device has finished.
func (d *Device) Synchronize() error { return d.call(cuCtxSynchronize) }
