package rdma

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/mooncake-go/mooncake/internal/memfd"
	"github.com/mooncake-go/mooncake/internal/transport"
	"github.com/mooncake-go/mooncake/internal/transport/pathtest"
)

func TestConformance(t *testing.T) {
	open(t)
	pathtest.Run(t, func(t *testing.T) (transport.Path, transport.Path) { return crossed(t) })
	require.Zero(t, pinnedBytes(t))
}

func pinnedBytes(t *testing.T) int {
	status, err := os.ReadFile("/proc/self/status")
	require.NoError(t, err)
	_, line, _ := strings.Cut(string(status), "VmPin:")
	kibibytes, err := strconv.Atoi(strings.Fields(line)[0])
	require.NoError(t, err)
	return kibibytes << 10
}

// copier sends all of a window but its first word to a mirror, again and again.
type copier struct {
	a, b           *Path
	window, mirror []byte
	number, round  uint64
}

func newCopier(a, b *Path, window, mirror []byte) *copier {
	return &copier{a: a, b: b, window: window, mirror: mirror, number: b.Expose(mirror, func() {})}
}

func (c *copier) send() {
	_, _ = rand.Read(c.window)
	c.round++
	c.a.Put(c.number, 8, c.window[8:])
	c.a.Signal(c.number, 0, c.round)
}

func (c *copier) check(t *testing.T) {
	flag := memfd.At[atomic.Uint64](c.mirror, 0)
	transport.Await(patience, func() bool { c.b.Poll(); return flag.Load() == c.round })
	require.Equal(t, c.round, flag.Load())
	require.True(t, bytes.Equal(c.window[8:], c.mirror[8:]))
}

// copy returns the bytes that each lane carried.
func (c *copier) copy(t *testing.T) [tcpLane + 1]int {
	locked(c.a, func() bool { clear(c.a.carried[:]); return true })
	c.send()
	c.a.Flush(patience)
	c.check(t)
	return locked(c.a, func() [tcpLane + 1]int { return c.a.carried })
}

// warm copies until TCP carries nothing.
func (c *copier) warm(t *testing.T) (carried [tcpLane + 1]int) {
	transport.Await(patience, func() bool { carried = c.copy(t); return carried[tcpLane] == 0 })
	require.Zero(t, carried[tcpLane])
	return carried
}

func TestALargePutIsStripedAndSplitOnceItsExtentsAreRegistered(t *testing.T) {
	const size = 4 * extentBytes
	own := open(t, "rxe0", "rxe1")
	own.ports[1].MessageBytes = 5000
	a, b := connect(t, own, open(t, "rxe1", "rxe0"))
	require.Equal(t, []string{"rxe0:1", "rxe1:1"}, a.NICs())
	c := newCopier(a, b, blank(t, size), blank(t, size))
	carried := c.warm(t)
	require.ElementsMatch(t, []int{size / 2, size/2 - 8}, carried[:2])
	require.Greater(t, locked(a, func() uint64 { return a.out.due }), c.round*size/5000)
}

func TestWithdrawAndDetachUnpinAndALateWriteIsDropped(t *testing.T) {
	a, b := crossed(t)
	old := newCopier(a, b, blank(t, extentBytes), blank(t, extentBytes))
	old.warm(t)
	// The sender writes before it hears of the withdrawal.
	a.mu.Lock()
	b.Withdraw(old.number)
	clear(old.mirror)
	a.out.put(old.number, 0, old.window, a.mostBytes)
	a.out.signal(old.number, 0, 9)
	a.issue()
	a.mu.Unlock()
	fresh := newCopier(a, b, old.window, blank(t, extentBytes))
	fresh.warm(t)
	require.True(t, bytes.Equal(make([]byte, extentBytes), old.mirror))
	require.Greater(t, locked(a, func() uint64 { return a.epoch.number }), uint64(1))
	require.Len(t, a.NICs(), 2)

	before := pinnedBytes(t)
	b.Withdraw(fresh.number)
	require.Equal(t, before-extentBytes, pinnedBytes(t))
	a.Detach(fresh.window)
	require.Equal(t, 2*2*((scratchBytes+4095)/4096*4096+probeBytes), pinnedBytes(t))
}

func TestPutsInFlightOutliveTheirMemory(t *testing.T) {
	a, b := crossed(t)
	c := newCopier(a, b, blank(t, 4<<20), blank(t, 4<<20))
	c.warm(t)
	c.send()
	window := c.window
	c.window = bytes.Clone(window)
	a.Detach(window)
	clear(window)
	c.check(t)
}

func TestAWriteDoesNotOvertakeAPutThatWentByTCP(t *testing.T) {
	a, b := crossed(t)
	c := newCopier(a, b, blank(t, 4096), blank(t, 4096))
	c.warm(t)
	shell(t, "tc qdisc add dev lo root netem delay 300ms")
	defer shell(t, "tc qdisc delete dev lo root")
	// What is detached goes by TCP.
	stale := blank(t, 4096)
	a.Put(c.number, 8, stale[8:])
	a.Detach(stale)
	require.Equal(t, len(stale)-8, c.copy(t)[tcpLane])
}

func TestARefusedRegistrationLosesNothing(t *testing.T) {
	const size = 8 * extentBytes
	const limited = "MOONCAKE_TEST_LIMITED"
	if open(t); os.Getenv(limited) == "" {
		// The limit does not bind a process that has CAP_IPC_LOCK.
		shell(t, fmt.Sprintf("ulimit -l 2048; %s=1 setpriv --bounding-set -ipc_lock '%s' -test.run %s", limited, os.Args[0], t.Name()))
		return
	}
	a, b := crossed(t)
	c := newCopier(a, b, blank(t, size), blank(t, size))
	for range 4 {
		require.Positive(t, c.copy(t)[tcpLane])
	}
	require.True(t, locked(a, func() bool { return a.everRefused }) && locked(b, func() bool { return b.everRefused }))
}

func TestAFlushNeedsNoCallAtThePeer(t *testing.T) {
	a, b := crossed(t)
	mirror := blank(t, 8)
	number := b.Expose(mirror, func() {})
	for value := range uint64(4 * receives) {
		a.Signal(number, 0, value+1)
	}
	a.Flush(patience)
	a.Close()
	b.Poll()
	require.EqualValues(t, 4*receives, memfd.At[atomic.Uint64](mirror, 0).Load())
}

func TestAPutAndASignalAllocateNothing(t *testing.T) {
	a, b := crossed(t)
	c := newCopier(a, b, blank(t, 4096), blank(t, 4096))
	c.warm(t)
	require.Zero(t, testing.AllocsPerRun(100, func() {
		c.send()
		for began := time.Now(); memfd.At[atomic.Uint64](c.mirror, 0).Load() != c.round && time.Since(began) < patience; {
			a.Poll()
			b.Poll()
		}
	}))
	c.check(t)
}

func TestAWatchedPathThatIsIdleUsesNoCPU(t *testing.T) {
	a, b := crossed(t)
	newCopier(a, b, blank(t, 4096), blank(t, 4096)).warm(t)
	a.Watch()
	b.Watch()
	used := func() time.Duration {
		var usage unix.Rusage
		require.NoError(t, unix.Getrusage(unix.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	const span = 300 * time.Millisecond
	require.Eventually(t, func() bool {
		before := used()
		time.Sleep(span)
		return used()-before < span/100
	}, patience, time.Millisecond)
}
