package rdma

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAnAcknowledgedPutIsIssuedAgainUnlessItsSignalLanded(t *testing.T) {
	const puts, putBytes = 4, 2 * stagedBytes
	for landed, next := range map[uint64]uint64{1: puts + 1, 2: 2 * (puts + 1)} {
		var o outbox
		o.rewind()
		window := blank(t, putBytes)
		for value := range uint64(2) {
			for range puts {
				o.put(1, 8, window, extentBytes)
			}
			o.signal(1, 0, value)
		}
		for ; o.issued < o.due; o.issued++ {
			o.at(o.issued).lanes = only(0)
		}
		// The NIC acknowledges all but the last signal.
		o.finished[0] = o.due - 1
		o.retire()
		require.Equal(t, o.due-1, o.retired, "puts that wait for a signal must not count as in flight")
		require.False(t, o.detach(window))
		window[0] = 1

		o.rewind()
		require.NoError(t, o.resume(landed))
		require.Equal(t, next, o.issued)
		for number := next; number < o.due-1; number++ {
			require.True(t, bytes.Equal(make([]byte, putBytes), o.at(number).data))
		}
	}
}
