package pathtest

import (
	"bytes"
	"math/rand/v2"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/mooncake-go/mooncake/internal/memfd"
	"github.com/mooncake-go/mooncake/internal/transport"
)

// Stream has a send 1000 signals without waiting for any. Each follows a put to a slot of its own, and
// one over earlier puts. b clears each slot when it is signalled, so a put that comes twice shows.
func Stream(t *testing.T, a, b transport.Path) {
	const signals, slotBytes, sharedBytes = 1000, 2000, 1 << 20
	const sharedAt = (signals + 1) * slotBytes
	window, mirror, expected := memory(t, sharedAt), memory(t, sharedAt+sharedBytes), make([]byte, sharedAt+sharedBytes)
	random := rand.New(rand.NewPCG(6, 0))
	randomize(random, window)
	var landed atomic.Uint64
	number := b.Expose(mirror, func() {
		value := landed.Load() + 1
		slot := mirror[value*slotBytes:][:slotBytes]
		assert.Equal(t, value, memfd.At[atomic.Uint64](mirror, 0).Load())
		assert.True(t, bytes.Equal(window[value*slotBytes:][:slotBytes], slot), "signal %d came before its data", value)
		clear(slot)
		landed.Store(value)
	})
	b.Watch()
	defer b.Unwatch()
	for value := 1; value <= signals; value++ {
		slot := window[value*slotBytes:][:slotBytes]
		// Near the multiples of 256 KiB, where a path may change from one wire to another.
		offset := (sharedAt>>18+1+random.IntN(3))<<18 - random.IntN(slotBytes)
		overwriting := slot[:random.IntN(slotBytes)]
		copy(expected[offset:], overwriting)
		a.Put(number, offset, overwriting)
		a.Put(number, value*slotBytes, slot)
		a.Signal(number, 0, uint64(value))
	}
	transport.Await(patience, func() bool { return landed.Load() >= signals })
	require.EqualValues(t, signals, landed.Load())
	require.True(t, bytes.Equal(expected[8:], mirror[8:]), "a put came twice, or out of order")
}
