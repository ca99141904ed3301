package node

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/mooncake-go/mooncake/internal/forks"
)

const (
	// handshakeTimeout bounds the age of a connection that has not proved itself.
	handshakeTimeout = 10 * time.Second
	// maxStrangers bounds the number of such connections. Beyond it, one that has been there for
	// strangerGrace makes room, so that silent clients keep nobody out.
	maxStrangers  = 64
	strangerGrace = 250 * time.Millisecond
)

// doors is where peers reach a node. A host with no address has only the first.
type doors struct {
	local  *net.UnixListener
	remote *net.TCPListener
	beats  *net.UDPConn

	lobby     sync.Mutex
	strangers map[stream]time.Time
}

func (n *Node) listen() (err error) {
	n.strangers = map[stream]time.Time{}
	if n.local, err = net.ListenUnix(localNetwork, &net.UnixAddr{Name: n.card.Socket}); err != nil {
		return err
	}
	address := n.settings.address()
	if !address.IsValid() {
		return nil
	}
	anyPort := netip.AddrPortFrom(address, 0)
	if n.remote, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(anyPort)); err == nil {
		n.beats, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(anyPort))
	}
	if err != nil {
		return fmt.Errorf("%w (MOONCAKE_HOST_IP must be an address of this host)", err)
	}
	n.card.Address = netip.AddrPortFrom(address, n.remote.Addr().(*net.TCPAddr).AddrPort().Port())
	n.card.BeatPort = n.beats.LocalAddr().(*net.UDPAddr).AddrPort().Port()
	return nil
}

func (n *Node) openDoors() {
	forks.Shun(n.local)
	n.workers.Go(func() { n.accept(n.local) })
	if n.remote != nil {
		forks.Shun(n.remote)
		forks.Shun(n.beats)
		n.workers.Go(func() { n.accept(n.remote) })
		n.workers.Go(n.hearDatagrams)
	}
}

func (d *doors) closeDoors() {
	for door, isOpen := range map[io.Closer]bool{d.local: d.local != nil, d.remote: d.remote != nil, d.beats: d.beats != nil} {
		if isOpen {
			_ = door.Close()
		}
	}
}

func (n *Node) accept(listener net.Listener) {
	for {
		accepted, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			n.log.Warn("accepting a peer failed", zap.Error(err))
			time.Sleep(time.Second)
			continue
		}
		conn := accepted.(stream)
		for !n.seatStranger(conn) {
			time.Sleep(time.Millisecond)
		}
		n.workers.Go(func() {
			defer n.forgetStranger(conn)
			if err := n.shakeHands(conn, n.admit); err != nil && !errors.Is(err, errHandedOver) {
				n.log.Debug("refused a connection", zap.Error(err))
			}
		})
	}
}

func (d *doors) seatStranger(conn stream) (seated bool) {
	d.lobby.Lock()
	defer d.lobby.Unlock()
	for other, since := range d.strangers {
		if len(d.strangers) == maxStrangers && time.Since(since) > strangerGrace {
			_ = other.Close()
			delete(d.strangers, other)
		}
	}
	if seated = len(d.strangers) < maxStrangers; seated {
		d.strangers[conn] = time.Now()
	}
	return seated
}

func (d *doors) forgetStranger(conn stream) {
	d.lobby.Lock()
	defer d.lobby.Unlock()
	delete(d.strangers, conn)
}
