// Package verbs calls libibverbs, for InfiniBand and RoCE. It opens the library at run time, so one
// build runs with or without it.
package verbs

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// ErrNoDevice is wrapped by the error that says why a machine has no device to use.
var ErrNoDevice = errors.New("no usable RDMA device")

// function is a function of the library.
type function struct {
	name    string
	address uintptr
}

var functions []*function

func declare(name string) *function {
	functions = append(functions, &function{name: name})
	return functions[len(functions)-1]
}

var (
	errnoLocation = declare("__errno_location")
	ibvForkInit   = declare("ibv_fork_init")
)

var loadLibrary = sync.OnceValue(func() error {
	library, err := purego.Dlopen("libibverbs.so.1", purego.RTLD_NOW)
	if err != nil {
		return err
	}
	for _, f := range functions {
		if f.address, err = purego.Dlsym(library, f.name); err != nil {
			return fmt.Errorf("rdma-core 34 or later is needed: %w", err)
		}
	}
	// Before Linux 5.12, a fork would otherwise leave the NIC with the child's copy of pinned pages.
	// The call fails if another library has registered memory first. Segments are hidden from forks anyway.
	_ = ibvForkInit.call()
	return nil
})

// call calls a function that returns 0 or an errno.
//
//go:uintptrescapes
func (f *function) call(args ...uintptr) error {
	result, _, _ := purego.SyscallN(f.address, args...)
	return f.errorOf(result)
}

func (f *function) errorOf(result uintptr) error {
	if code := int32(result); code != 0 {
		return fmt.Errorf("%s: %w", f.name, unix.Errno(max(code, -code)))
	}
	return nil
}

// frame holds the arguments of calls on the data path, which purego would otherwise allocate.
type frame [3]uintptr

func (f *frame) call(address, first, second, third uintptr) uintptr {
	*f = frame{first, second, third}
	result, _, _ := purego.SyscallN(address, f[:]...)
	return result
}

// create calls a function that returns a *T, or else null with errno set.
//
//go:uintptrescapes
func create[T any](f *function, args ...uintptr) (*T, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	location, _, _ := purego.SyscallN(errnoLocation.address)
	object, _, _ := purego.SyscallN(f.address, args...)
	if object == 0 {
		return nil, fmt.Errorf("%s: %w", f.name, unix.Errno(*foreign[int32](location)))
	}
	return foreign[T](object), nil
}

// foreign returns a pointer to the library's memory.
func foreign[T any](address uintptr) *T { return *(**T)(unsafe.Pointer(&address)) }

// addressOf is for memory that cannot move: the library's, or Go's heap.
func addressOf[T any](object *T) uintptr { return uintptr(unsafe.Pointer(object)) }
