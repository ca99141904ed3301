// Command cgo is the C library that mooncake.h describes. Build it with -buildmode=c-shared.
package main

// #include "mooncake.h"
import "C"

import (
	"context"
	"errors"
	"runtime/cgo"

	"github.com/mooncake-go/mooncake/gpu"
	"github.com/mooncake-go/mooncake/kernels"
	"github.com/mooncake-go/mooncake/pg"
	"github.com/mooncake-go/mooncake/tensor"
)

func main() {}

// These fail to compile if the header and Go differ.
var (
	_ = [1]struct{}{}[C.MOONCAKE_OPAQUE-tensor.Opaque]
	_ = [1]struct{}{}[C.MOONCAKE_MAX_RANKS-pg.MaxRanks]
)

//export mooncake_configure
func mooncake_configure(kernelDir *C.char, interrupted C.mooncake_interrupted) {
	kernels.SetDir(C.GoString(kernelDir))
	caller = callerContext{context.Background(), interrupted}
}

//export mooncake_release
func mooncake_release(handle C.mooncake_handle) { cgo.Handle(handle).Delete() }

func newHandle(object any) C.mooncake_handle { return C.mooncake_handle(cgo.NewHandle(object)) }

func objectOf[T any](handle C.mooncake_handle) *T { return cgo.Handle(handle).Value().(*T) }

func statusOf(err error) C.mooncake_status {
	if err == nil {
		return C.mooncake_status{}
	}
	status := C.mooncake_status{code: C.MOONCAKE_FAILED, message: C.CString(err.Error())}
	if _, ok := errors.AsType[*pg.ArgumentError](err); ok {
		status.code = C.MOONCAKE_BAD_ARGUMENT
	} else if _, ok := errors.AsType[*pg.TimeoutError](err); ok {
		status.code = C.MOONCAKE_TIMED_OUT
	}
	return status
}

func viewOf(v C.mooncake_view) tensor.View {
	if v.device == C.MOONCAKE_HOST {
		return tensor.OnHost(v.data, int(v.length), tensor.DType(v.dtype))
	}
	return tensor.OnGPU(int(v.device), uint64(uintptr(v.data)), int(v.length), tensor.DType(v.dtype))
}

func streamOf(s C.mooncake_stream) gpu.Stream {
	return gpu.Stream{Device: int(s.device), Handle: uintptr(s.handle)}
}
