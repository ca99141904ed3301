package rdma

import (
	"net"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/mooncake-go/mooncake/internal/transport"
)

func TestAPortIsUsedAgainAfterItsGIDChanges(t *testing.T) {
	secondCable(t)
	a, b := connect(t, open(t, "rxe2"), open(t, "rxe3"))
	seenAs := func() string { return locked(b, func() string { return net.IP(b.lanes[0].peer.GID[:]).String() }) }
	require.Equal(t, "198.51.100.2", seenAs())
	// The old entry is in use, so the new one has another index.
	shell(t, "ip address delete 198.51.100.2/24 dev veth2; ip address add 198.51.100.12/24 dev veth2")
	c := newCopier(a, b, blank(t, 4096), blank(t, 4096))
	transport.Await(patience, func() bool { return c.copy(t)[0] > 0 && seenAs() == "198.51.100.12" })
	require.Equal(t, "198.51.100.12", seenAs())
	require.Positive(t, c.warm(t)[0])
}

func TestAPortThatIsDownKeepsItsPlaceAndIsUsedOnceItIsUp(t *testing.T) {
	secondCable(t)
	shell(t, "ip link set veth2 down")
	_, err := Open([]string{"rxe2"})
	require.ErrorContains(t, err, "rxe2:1: the port is not active")
	a, b := connect(t, open(t, "rxe2", "rxe0"), open(t, "rxe3", "rxe1"))
	require.Equal(t, [][]string{{"rxe0:1"}, {"rxe1:1"}}, [][]string{a.NICs(), b.NICs()})
	c := newCopier(a, b, blank(t, 2*extentBytes), blank(t, 2*extentBytes))
	transport.Await(patience, func() bool { c.copy(t); return locked(a, func() bool { return a.epoch.looked > 0 }) })
	require.EqualValues(t, 1, locked(a, func() uint64 { return a.epoch.number }))

	shell(t, "ip link set veth2 up")
	transport.Await(patience, func() bool { return c.copy(t)[0] > 0 })
	carried := c.warm(t)
	require.NotContains(t, carried[:2], 0)
}

func TestDevicesAreInTheOrderOfTheirNumbers(t *testing.T) {
	names := []string{"mlx4_11", "mlx5_0", "mlx5_2", "mlx5_10", "mlx5_bond_0", "rocep9s0f1", "rocep10s0f0"}
	require.Equal(t, names, slices.SortedFunc(slices.Values(slices.Sorted(slices.Values(names))), compareNames))
}

func TestPortsTakeGoodSettingsAndRefuseBadOnes(t *testing.T) {
	t.Setenv("MC_IB_TC", "106")
	t.Setenv("MC_IB_SL", "3")
	t.Setenv("MC_PKEY_INDEX", "0")
	a, b := crossed(t)
	newCopier(a, b, blank(t, 4096), blank(t, 4096)).warm(t)
	t.Setenv("MC_PKEY_INDEX", "999")
	_, err := Open(nil)
	require.ErrorContains(t, err, `rxe0:1: bad setting: MC_PKEY_INDEX is "999"`)
}
