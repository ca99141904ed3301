package rendezvous

import (
	"bytes"
	"encoding/binary"
	"io"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
)

func sampleRequests() []request {
	value := []byte("12")
	return []request{
		keyRequest(queryWait, "key"),
		{query: queryCancelWait},
		keyRequest(querySet, "key", value),
		keyRequest(queryCompareSet, "key", value, value),
		keyRequest(queryAppend, "key", value),
		{query: queryAdd, keys: wireKeys("key"), number: -1},
		keyRequest(queryGet, "key"),
		keyRequest(queryCheck, "key"),
		{query: queryMultiSet, keys: wireKeys("a", "b"), values: [][]byte{value, nil}},
		{query: queryMultiGet, keys: wireKeys("a", "missing")},
		{query: queryNumKeys},
		{query: queryListKeys},
		keyRequest(queryDelete, "key"),
		{query: queryPing, number: 7},
		keyRequest(queryQueuePush, "jobs", value),
		keyRequest(queryQueueLen, "jobs"),
		keyRequest(queryQueuePop, "jobs"),
		{query: queryBarrier, keys: wireKeys("gate"), number: 2},
	}
}

func FuzzSession(f *testing.F) {
	f.Add(encode(sampleRequests()...))
	for _, r := range sampleRequests() {
		f.Add(encode(r))
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		// What the parser accepts is within the limits, and encodes to the bytes that it came from.
		var accepted []request
		in := newDecoder(bytes.NewReader(stream))
		for r, err := readRequest(in); err == nil; r, err = readRequest(in) {
			require.NoError(t, r.checkLimits())
			accepted = append(accepted, r)
		}
		require.True(t, bytes.HasPrefix(stream, encode(accepted...)))

		table := newTable()
		s := newSession(table, struct {
			io.Reader
			io.Writer
		}{bytes.NewReader(stream), io.Discard})
		require.Error(t, s.serve())
		s.endWait(false)
		require.Empty(t, table.waiters)
	})
}

func TestTruncatedRequestIsAnError(t *testing.T) {
	for _, r := range sampleRequests() {
		stream := encode(r)
		for length := range stream {
			_, err := readRequest(newDecoder(bytes.NewReader(stream[:length])))
			require.Error(t, err, "query %d cut to %d bytes", r.query, length)
		}
	}
}

func TestFalseLengthsAllocateLittle(t *testing.T) {
	stream := []byte{byte(queryMultiSet)}
	for _, length := range []uint64{MaxKeysPerCall, 0, MaxValueBytes} {
		stream = binary.LittleEndian.AppendUint64(stream, length)
	}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := readRequest(newDecoder(bytes.NewReader(stream)))
	runtime.ReadMemStats(&after)
	require.ErrorIs(t, err, io.EOF)
	require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(256<<10))
}

func TestFieldsShareTheMessageBudget(t *testing.T) {
	in := newDecoder(bytes.NewReader(encode(request{query: queryCheck, keys: []string{"abc", "def"}})[1:]))
	in.budgetBytes = 5
	in.keys(MaxKeysPerCall)
	require.ErrorIs(t, in.err, ErrTooLarge)
}
