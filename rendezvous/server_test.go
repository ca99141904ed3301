package rendezvous

import (
	"encoding/binary"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestListenBindsOnlyItsAddress(t *testing.T) {
	require.Equal(t, "127.0.0.1", startServer(t).Addr().(*net.TCPAddr).IP.String())
}

func TestServerHangsUpOnBadInput(t *testing.T) {
	server := startServer(t)
	withLength := func(stream []byte, length uint64) []byte { return binary.LittleEndian.AppendUint64(stream, length) }
	start := func(q query) []byte { return append(encode(opening), byte(q)) }
	for name, stream := range map[string][]byte{
		"no opening":      encode(request{query: queryPing}),
		"wrong magic":     encode(request{query: queryValidate, number: 1}),
		"second opening":  encode(opening, opening),
		"unknown query":   start(queryBarrier + 1),
		"long key":        withLength(start(queryGet), maxWireKeyBytes+1),
		"long value":      withLength(withLength(start(querySet), 0), MaxValueBytes+1),
		"many keys":       withLength(start(queryWait), MaxKeysPerCall+1),
		"negative length": withLength(start(queryMultiSet), 1<<63),
	} {
		t.Run(name, func(t *testing.T) {
			l := connectRaw(t, server)
			_, err := l.conn.Write(stream)
			require.NoError(t, err)
			requireHungUp(t, l)
		})
	}
	returns(t, int64(0))(connect(t, server).NumKeys(testContext(t)))
}

func TestSilentConnectionExpires(t *testing.T) {
	server, err := listen("127.0.0.1:0", admission{maxCount: 2, maxAge: time.Millisecond})
	require.NoError(t, err)
	closeAtEnd(t, server)
	requireHungUp(t, connectRaw(t, server))
}

func TestSilentConnectionsMakeWayForClients(t *testing.T) {
	server, err := listen("127.0.0.1:0", admission{maxCount: 2, maxAge: time.Hour})
	require.NoError(t, err)
	closeAtEnd(t, server)
	oldest, newest := connectRaw(t, server), connectRaw(t, server)
	returns(t, int64(0))(connect(t, server).NumKeys(testContext(t)))
	requireHungUp(t, oldest)
	newest.sendConfirmed(opening)
	require.NoError(t, newest.in.err)
}

func TestStalledClientsHoldUpNoOther(t *testing.T) {
	ctx, server := testContext(t), startServer(t)
	client := connect(t, server)
	require.NoError(t, client.Set(ctx, "big", make([]byte, MaxValueBytes)))

	notReading := connectRaw(t, server)
	notReading.send(opening, request{query: queryMultiGet, keys: wireKeys("big", "big", "big", "big")})
	require.EqualValues(t, MaxValueBytes, notReading.in.int64())
	halfSent := encode(opening, keyRequest(querySet, "big", []byte("value")))
	_, err := connectRaw(t, server).conn.Write(halfSent[:len(halfSent)-1])
	require.NoError(t, err)

	require.NoError(t, client.Set(ctx, "big", []byte("small")))
	returns(t, []byte("small"))(client.Get(ctx, "big"))
}

func TestHangUpRemovesTheWaiter(t *testing.T) {
	server := startServer(t)
	l := connectRaw(t, server)
	l.send(opening, keyRequest(queryWait, "never"))
	awaitWaiters(t, server, "never", 1)
	require.NoError(t, l.conn.Close())
	awaitWaiters(t, server, "never", 0)
}

func TestCloseLetsAReleasedGetFinish(t *testing.T) {
	server := startServer(t)
	reader, idle := connectRaw(t, server), connect(t, server)
	reader.send(opening, keyRequest(queryWait, "last"))
	awaitWaiters(t, server, "last", 1)
	require.NoError(t, idle.Set(testContext(t), "last", []byte("word")))
	closing := inBackground(func() (any, error) { return nil, server.Close() })

	time.Sleep(3 * drainInterval) // a slow reader, which a server that only paused would drop
	require.Equal(t, replyStopWaiting, reader.in.byte())
	require.Equal(t, []byte("word"), exchangeValue(reader, keyRequest(queryGet, "last")))
	returns[any](t, nil)(closing())
	requireHungUp(t, reader)
}
