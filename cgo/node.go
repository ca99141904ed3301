package main

// #include "mooncake.h"
import "C"

import (
	"cmp"
	"errors"
	"sync"
	"time"

	"github.com/mooncake-go/mooncake/pg"
)

// process holds the open nodes, since its settings are for all of them.
var process = struct {
	sync.Mutex
	nodes map[*pg.Node]struct{}
	// failureTimeout is 0 until it is set.
	failureTimeout time.Duration
}{nodes: map[*pg.Node]struct{}{}}

//export mooncake_node_open
func mooncake_node_open(rank C.int64_t, node *C.mooncake_handle) C.mooncake_status {
	refreshEnvironment()
	n, err := pg.NewNode(int(rank), nil)
	if err != nil {
		return statusOf(err)
	}
	process.Lock()
	defer process.Unlock()
	process.nodes[n], *node = struct{}{}, newHandle(n)
	return statusOf(configure(n))
}

//export mooncake_node_close
func mooncake_node_close(node C.mooncake_handle) {
	n := objectOf[pg.Node](node)
	process.Lock()
	delete(process.nodes, n)
	process.Unlock()
	n.Close()
}

// A silent peer is evicted from all groups and transfers at once, so the shorter limit counts.
//
//export mooncake_limit_silence
func mooncake_limit_silence(collectiveUS, p2pUS C.int64_t) C.mooncake_status {
	shorterUS := min(cmp.Or(collectiveUS, p2pUS), cmp.Or(p2pUS, collectiveUS))
	if shorterUS == 0 {
		return statusOf(nil)
	}
	process.Lock()
	defer process.Unlock()
	process.failureTimeout = max(milliseconds(shorterUS/1000), pg.MinFailureTimeout)
	var err error
	for n := range process.nodes {
		err = errors.Join(err, configure(n))
	}
	return statusOf(err)
}

func configure(n *pg.Node) error {
	if process.failureTimeout == 0 {
		return nil
	}
	return n.SetFailureTimeout(process.failureTimeout)
}
