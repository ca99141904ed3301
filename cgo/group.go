package main

// #include "mooncake.h"
import "C"

import (
	"unsafe"

	"github.com/mooncake-go/mooncake/pg"
	"github.com/mooncake-go/mooncake/tensor"
)

//export mooncake_node_open
func mooncake_node_open(rank C.int64_t, node *C.mooncake_handle) C.mooncake_status {
	n, err := pg.NewNode(int(rank), nil)
	if err == nil {
		*node = newHandle(n)
	}
	return statusOf(err)
}

//export mooncake_node_close
func mooncake_node_close(node C.mooncake_handle) { objectOf[pg.Node](node).Close() }

//export mooncake_group_open
func mooncake_group_open(node C.mooncake_handle, config *C.mooncake_group_config, group *C.mooncake_handle) C.mooncake_status {
	g, err := objectOf[pg.Node](node).NewGroup(caller, pg.GroupConfig{
		Name: C.GoString(config.name), Ranks: ints(config.ranks, config.size),
		Store: foreignStore{&config.store}, Timeout: milliseconds(config.timeout_ms),
		// A backend, not its tensors, decides whether a call is on the host or the GPU.
		OneKind: true,
	})
	if err == nil {
		*group = newHandle(g)
	}
	return statusOf(err)
}

//export mooncake_group_set_timeout
func mooncake_group_set_timeout(group C.mooncake_handle, timeoutMS C.int64_t) C.mooncake_status {
	return statusOf(objectOf[pg.Group](group).SetTimeout(milliseconds(timeoutMS)))
}

//export mooncake_group_abort
func mooncake_group_abort(group C.mooncake_handle) { objectOf[pg.Group](group).Abort() }

//export mooncake_group_shutdown
func mooncake_group_shutdown(group C.mooncake_handle, graceMS C.int64_t) C.mooncake_status {
	ctx, cancel := callerWithin(graceMS)
	defer cancel()
	return statusOf(objectOf[pg.Group](group).Shutdown(ctx))
}

func groupOn(group C.mooncake_handle, stream C.mooncake_stream) *pg.Group {
	g := objectOf[pg.Group](group)
	if stream.device == tensor.Host {
		return g
	}
	return g.On(streamOf(stream))
}

// ints returns the caller's own memory.
func ints(first *C.int64_t, count C.int64_t) []int {
	return unsafe.Slice((*int)(unsafe.Pointer(first)), count)
}
