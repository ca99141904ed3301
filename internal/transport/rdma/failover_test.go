package rdma

import (
	"context"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/mooncake-go/mooncake/internal/transport"
	"github.com/mooncake-go/mooncake/internal/transport/pathtest"
)

// meddled runs a function before each signal.
type meddled struct {
	*Path
	signals int
	before  func(signal int)
}

func (m *meddled) Signal(mirror uint64, offset int, value uint64) {
	m.signals++
	m.before(m.signals)
	m.Path.Signal(mirror, offset, value)
}

func TestWhenLinksGoDownAnotherNICAndThenTCPTakeOver(t *testing.T) {
	secondCable(t)
	a, b := connect(t, open(t, "rxe0", "rxe2"), open(t, "rxe1", "rxe3"))
	defer shell(t, "ip link set veth0 up")
	awaitNICs := func(names ...string) {
		transport.Await(patience, func() bool { return locked(a, func() bool { return a.epoch.settled && len(a.epoch.up) == len(names) }) })
		assert.Equal(t, names, a.NICs())
	}
	pathtest.Exchange(t, &meddled{Path: a, before: func(signal int) {
		switch signal {
		case 21:
			shell(t, "ip link set veth2 down")
		case 41:
			awaitNICs("rxe0:1")
		case 81:
			shell(t, "ip link set veth0 down")
		case 119:
			awaitNICs()
		}
	}}, b)

	shell(t, "ip link set veth0 up; ip link set veth2 up")
	a.mu.Lock()
	a.pause = shortestPause
	a.mu.Unlock()
	c := newCopier(a, b, blank(t, 2*extentBytes), blank(t, 2*extentBytes))
	transport.Await(patience, func() bool { return c.copy(t)[1] > 0 && len(a.NICs()) == 2 })
	carried := c.warm(t)
	require.NotContains(t, carried[:2], 0)
}

func TestNothingComesTwiceIfOnlyTheAcknowledgementsAreLost(t *testing.T) {
	secondCable(t)
	a, b := connect(t, open(t, "rxe0", "rxe2"), open(t, "rxe1", "rxe3"))
	pathtest.Stream(t, &meddled{Path: a, before: func(signal int) {
		if signal <= 400 {
			a.Flush(patience)
		}
		if signal == 400 {
			shell(t, "tc qdisc add dev veth3 root netem loss 100%")
		}
	}}, b)
	require.Greater(t, locked(a, func() uint64 { return a.epoch.number }), uint64(1))
}

func TestNothingIsLostIfEpochsEndAtRandom(t *testing.T) {
	a, b := crossed(t)
	random := rand.New(rand.NewPCG(7, 0))
	pathtest.Stream(t, &meddled{Path: a, before: func(int) {
		if random.IntN(20) == 0 {
			a.Flush(patience)
		}
		for _, p := range []*Path{a, b} {
			p.mu.Lock()
			if random.IntN(100) == 0 && p.epoch.met {
				p.beginEpoch()
			}
			p.mu.Unlock()
		}
	}}, b)
}

func TestAFailedUpgradeFailsAtBothEndsAndLeavesTCP(t *testing.T) {
	secondCable(t)
	nics := [2]*NICs{open(t, "rxe2"), open(t, "rxe3")}
	pair := sides(t)
	Decline(pair[1])
	_, err := nics[0].Upgrade(t.Context(), pair[0])
	require.ErrorIs(t, err, errDeclined)
	pathtest.Stream(t, pair[0], pair[1])

	pair = sides(t)
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	_, err = nics[0].Upgrade(ctx, pair[0])
	require.ErrorIs(t, err, context.DeadlineExceeded)
	_, err = nics[1].Upgrade(t.Context(), pair[1])
	require.ErrorIs(t, err, errDeclined)
	pathtest.Stream(t, pair[0], pair[1])

	shell(t, "tc qdisc add dev veth3 root netem loss 100%")
	pair = sides(t)
	_, failures := upgradeBoth(t, nics, pair)
	require.ErrorContains(t, failures[0], "rxe2:1")
	require.ErrorContains(t, failures[1], "rxe3:1")
	pathtest.Stream(t, pair[0], pair[1])
}

func TestEndsWithUnequalNICsUseThePairsThatThereAre(t *testing.T) {
	a, b := connect(t, open(t), open(t, "rxe1"))
	require.Equal(t, [][]string{{"rxe0:1"}, {"rxe1:1"}}, [][]string{a.NICs(), b.NICs()})
	newCopier(a, b, blank(t, 2*extentBytes), blank(t, 2*extentBytes)).warm(t)
}
