package rdma

import (
	"net"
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
