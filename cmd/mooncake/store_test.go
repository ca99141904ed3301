package main

import (
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestStoreOutlivesRankZero(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
		store := start(t, mooncake(t, "store", "--listen", " 127.0.0.1:0 "))
		address := store.expect(`listening on (127\.0\.0\.1:\d+);`)[0]
		variables := strings.Fields(store.expect(`^export (.*)`)[0])
		startRankZero := func(replacement string) *running {
			command := mooncake(t, "test-rank")
			command.Env = append(append(command.Env, variables...), "RANK=0", "WORLD_SIZE=2", "MOONCAKE_REPLACEMENT="+replacement)
			return start(t, command)
		}
		first := startRankZero("0")
		first.rank(0, false).signal(syscall.SIGKILL)
		first.finish(-1)
		second := startRankZero("1")
		second.rank(0, true).exit(7)
		second.finish(7)

		assert.Contains(t, start(t, mooncake(t, "store", "--listen", address)).finish(1), "address already in use")
		store.signal(signal)
		assert.Empty(t, store.finish(0))
	}
}

func TestStoreNeedsAHostAndAPort(t *testing.T) {
	for _, address := range []string{"", "29500", ":29500", "localhost", "127.0.0.1:", "127.0.0.1:65536", "tcp://127.0.0.1:1"} {
		assert.Regexp(t, `^mooncake store: --listen.*$`, start(t, mooncake(t, "store", "--listen", address)).finish(1))
	}
}
