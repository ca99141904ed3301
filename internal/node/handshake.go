package node

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/mooncake-go/mooncake/internal/membership"
	"github.com/mooncake-go/mooncake/internal/memfd"
)

const (
	// handshakeTimeout bounds the age of a connection that has not proved itself.
	handshakeTimeout = 10 * time.Second
	// maxHandshakes bounds the number of such connections.
	maxHandshakes = 64
)

var errWrongKey = errors.New("its key differs from ours: MOONCAKE_SECRET must be the same on every rank")

// greeting is a message of the handshake. Each side proves that it read the listener's card by
// signing the other's nonce, and only then gets or gives an arena:
//
//	listener: member, nonce    dialler: member, nonce, proof    listener: proof, arena    dialler: card, arena
type greeting struct {
	Member  membership.Member
	Joining bool
	Nonce   string
	Proof   []byte
	Card    card `json:",omitzero"`
}

func prove(listener card, nonce string, from, to membership.Member) []byte {
	mac := hmac.New(sha256.New, []byte(listener.Key+strings.TrimSpace(os.Getenv("MOONCAKE_SECRET"))))
	_, _ = fmt.Fprint(mac, nonce, from, to)
	return mac.Sum(nil)
}

// handshake is one side of a link in the making.
type handshake struct {
	*link
	node *Node
	self membership.Member
}

func (n *Node) dial(peer card, joining bool) error {
	conn, err := net.DialUnix(network, nil, &net.UnixAddr{Name: peer.Socket})
	if err != nil {
		return err
	}
	return n.shakeHands(conn, func(h *handshake) (err error) {
		var challenge, reply greeting
		if err := h.hear(&challenge); err != nil {
			return err
		}
		if err := h.reserve(challenge.Member, func() bool { return challenge.Member.Rank == peer.Rank }); err != nil {
			return err
		}
		claim := greeting{Member: h.self, Joining: joining, Nonce: rand.Text(), Proof: prove(peer, challenge.Nonce, h.self, h.member)}
		if err := h.send(claim, nil); err != nil {
			return err
		}
		if h.arena, err = h.receive(&reply, 1); err != nil {
			return err
		}
		if !hmac.Equal(reply.Proof, prove(peer, claim.Nonce, h.member, h.self)) {
			return fmt.Errorf("mooncake: cannot link to rank %d: %w", peer.Rank, errWrongKey)
		}
		h.card = peer
		n.beat()
		return h.send(greeting{Card: n.card}, n.arena.File)
	})
}

func (n *Node) accept() {
	slots := make(chan struct{}, maxHandshakes)
	for {
		conn, err := n.listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			n.log.Warn("accepting a peer failed", zap.Error(err))
			time.Sleep(time.Second)
			continue
		}
		slots <- struct{}{}
		n.workers.Go(func() {
			defer func() { <-slots }()
			if err := n.shakeHands(conn, n.admit); err != nil {
				n.log.Debug("refused a connection", zap.Error(err))
			}
		})
	}
}

func (n *Node) admit(h *handshake) (err error) {
	challenge := greeting{Member: h.self, Nonce: rand.Text()}
	if err := h.send(challenge, nil); err != nil {
		return err
	}
	var claim, last greeting
	if err := h.hear(&claim); err != nil {
		return err
	}
	if !hmac.Equal(claim.Proof, prove(n.card, challenge.Nonce, claim.Member, h.self)) {
		return errors.Join(errWrongKey, h.send(greeting{}, nil))
	}
	if err := h.reserve(claim.Member, func() bool {
		if claim.Joining {
			return n.machine != nil
		}
		expected := n.expected[claim.Member.Rank]
		return expected && n.linkTo(claim.Member.Rank) == nil
	}); err != nil {
		return err
	}
	n.beat()
	if err := h.send(greeting{Proof: prove(n.card, claim.Nonce, h.self, h.member)}, n.arena.File); err != nil {
		return err
	}
	h.arena, err = h.receive(&last, 1)
	h.card = last.Card
	return err
}

func (h *handshake) hear(g *greeting) error {
	file, err := h.receive(g, 1)
	_ = file.Close()
	return err
}

// reserve keeps two nodes that dial each other from getting two links.
func (h *handshake) reserve(peer membership.Member, wanted func() bool) error {
	n := h.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if !wanted() || n.shaking[peer.ID] || n.links[peer.ID] != nil {
		return fmt.Errorf("a link to rank %d is not wanted", peer.Rank)
	}
	h.member, n.shaking[peer.ID] = peer, true
	return nil
}

// shakeHands runs one side of the handshake, and keeps the link.
func (n *Node) shakeHands(conn *net.UnixConn, side func(*handshake) error) error {
	n.mu.Lock()
	h := &handshake{&link{socket: newSocket(conn), clockOffset: math.MaxInt64, hellos: map[string][]hello{}}, n, n.self}
	n.mu.Unlock()
	_ = conn.SetReadDeadline(time.Now().Add(handshakeTimeout))
	shaken := make(chan struct{})
	go func() {
		select {
		case <-n.closing:
			_ = conn.Close()
		case <-shaken:
		}
	}()
	err := side(h)
	close(shaken)
	_ = conn.SetReadDeadline(time.Time{})
	if err == nil {
		h.head, err = memfd.Map(h.arena, 0, pulseBytes)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.shaking, h.member.ID)
	if err == nil && (n.holders == 0 || n.self != h.self) {
		err = fmt.Errorf("a link to rank %d is no longer wanted", h.member.Rank)
	}
	if err != nil {
		_ = conn.Close()
		n.free(h.link)
		return err
	}
	h.clockOffset = now() - time.Duration(h.pulse().beat.Load())
	n.links[h.member.ID], n.cards[h.member.Rank] = h.link, h.card
	n.workers.Go(func() { n.serve(h.link) })
	n.announce()
	n.log.Debug("linked", zap.Int("peer", h.member.Rank))
	return nil
}

// linkTo returns a link to a node of that rank, or nil.
func (n *Node) linkTo(rank int) *link {
	for _, l := range n.links {
		if l.member.Rank == rank && !l.dropped {
			return l
		}
	}
	return nil
}
