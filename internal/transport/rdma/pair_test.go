package rdma

import (
	"context"
	"errors"
	"net"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/mooncake-go/mooncake/internal/memfd"
	"github.com/mooncake-go/mooncake/internal/transport/tcp"
	"github.com/mooncake-go/mooncake/internal/verbs"
)

const patience = time.Minute

// open skips outside the guest of tools/softroce-vm: these tests cut links, which is not for a real host.
func open(t *testing.T, names ...string) *NICs {
	if os.Getenv("SOFTROCE_GUEST") == "" {
		t.Skip("needs Soft-RoCE devices: run make test-rdma")
	}
	nics, err := Open(names)
	require.NoError(t, err)
	t.Cleanup(nics.Close)
	return nics
}

func shell(t *testing.T, script string) {
	output, err := exec.Command("sh", "-ec", script).CombinedOutput()
	require.NoError(t, err, "%s", output)
}

func sides(t *testing.T) (pair [2]*tcp.Path) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer func() { _ = listener.Close() }()
	dialled, err := net.Dial("tcp", listener.Addr().String())
	require.NoError(t, err)
	accepted, err := listener.Accept()
	require.NoError(t, err)
	for i, conn := range []net.Conn{dialled, accepted} {
		pair[i], err = tcp.New(conn.(*net.TCPConn), func(error) {})
		require.NoError(t, err)
		t.Cleanup(pair[i].Close)
	}
	return pair
}

func upgradeBoth(t *testing.T, nics [2]*NICs, pair [2]*tcp.Path) (paths [2]*Path, failures [2]error) {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	done := make(chan struct{})
	go func() {
		defer close(done)
		paths[0], failures[0] = nics[0].Upgrade(ctx, pair[0])
	}()
	paths[1], failures[1] = nics[1].Upgrade(ctx, pair[1])
	<-done
	return paths, failures
}

func connect(t *testing.T, own, peer *NICs) (a, b *Path) {
	paths, failures := upgradeBoth(t, [2]*NICs{own, peer}, sides(t))
	require.NoError(t, errors.Join(failures[:]...))
	t.Cleanup(paths[0].Close)
	t.Cleanup(paths[1].Close)
	return paths[0], paths[1]
}

// crossed has two lanes, which both cross the guest's cable.
func crossed(t *testing.T) (a, b *Path) {
	return connect(t, open(t, "rxe0", "rxe1"), open(t, "rxe1:1", "rxe0:1"))
}

// secondCable wires rxe2 to rxe3, for the length of a test.
func secondCable(t *testing.T) {
	open(t)
	shell(t, `ip link add veth2 type veth peer name veth3
		for i in 2 3; do
			echo 1 >/proc/sys/net/ipv4/conf/veth$i/accept_local
			ip address add 198.51.100.$i/24 dev veth$i
			ip link set veth$i mtu 4200 up
		done
		for i in 2 3; do rdma link add rxe$i type rxe netdev veth$i; done`)
	t.Cleanup(func() { shell(t, "rdma link delete rxe2; rdma link delete rxe3; ip link delete veth2") })
}

func blank(t *testing.T, size int) []byte {
	memory, err := memfd.Blank(size)
	require.NoError(t, err)
	t.Cleanup(memory.Unmap)
	return memory
}

func locked[T any](p *Path, read func() T) T {
	p.mu.Lock()
	defer p.mu.Unlock()
	return read()
}

func TestOpenSaysWhyThereIsNoNIC(t *testing.T) {
	_, err := Open([]string{"absent"})
	require.ErrorIs(t, err, verbs.ErrNoDevice)
	require.Len(t, open(t).ports, 2)
	require.ErrorContains(t, err, "absent: no such device")
	_, err = Open([]string{"rxe0:2"})
	require.ErrorContains(t, err, "rxe0:2: no such port")
}
