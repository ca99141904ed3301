package node

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/mooncake-go/mooncake/internal/memfd"
)

// handshakeTimeout bounds the age of a connection that has not proved itself.
const handshakeTimeout = 10 * time.Second

var errWrongKey = errors.New("its key differs from ours: MOONCAKE_SECRET must be the same on every rank")

// greeting is a message of the handshake. Each side proves that it read the listener's card by
// signing the other's nonce, and only then gets or gives a life segment:
//
//	listener: nonce    dialler: rank, nonce, proof    listener: proof, life    dialler: life
type greeting struct {
	Rank  int
	Nonce string
	Proof []byte
}

func prove(listener card, nonce string, from, to int) []byte {
	mac := hmac.New(sha256.New, []byte(listener.Key+strings.TrimSpace(os.Getenv("MOONCAKE_SECRET"))))
	_, _ = fmt.Fprintf(mac, "%s %d %d", nonce, from, to)
	return mac.Sum(nil)
}

func (n *Node) dial(peer card, rank int) error {
	conn, err := net.DialUnix(network, nil, &net.UnixAddr{Name: peer.Socket})
	if err != nil {
		return err
	}
	return n.shakeHands(conn, func(l *link) (*os.File, error) {
		var challenge, answer greeting
		if err := l.receiveOnly(&challenge); err != nil {
			return nil, err
		}
		if challenge.Rank != rank {
			return nil, fmt.Errorf("rank %d answered", challenge.Rank)
		}
		nonce := rand.Text()
		if err := l.send(greeting{n.rank, nonce, prove(peer, challenge.Nonce, n.rank, rank)}, nil); err != nil {
			return nil, err
		}
		life, err := l.receive(&answer)
		if err != nil {
			return nil, err
		}
		if !hmac.Equal(answer.Proof, prove(peer, nonce, rank, n.rank)) {
			return life, fmt.Errorf("mooncake: cannot link to rank %d: %w", rank, errWrongKey)
		}
		l.rank = rank
		return life, l.send(greeting{}, n.lifeFile)
	})
}

func (n *Node) admit(conn *net.UnixConn) error {
	return n.shakeHands(conn, func(l *link) (*os.File, error) {
		nonce := rand.Text()
		if err := l.send(greeting{Rank: n.rank, Nonce: nonce}, nil); err != nil {
			return nil, err
		}
		var claim greeting
		if err := l.receiveOnly(&claim); err != nil {
			return nil, err
		}
		if !hmac.Equal(claim.Proof, prove(n.card, nonce, claim.Rank, n.rank)) {
			return nil, errors.Join(errWrongKey, l.send(greeting{}, nil))
		}
		n.mu.Lock()
		welcome := n.expected[claim.Rank] && n.links[claim.Rank] == nil
		n.mu.Unlock()
		if !welcome {
			return nil, fmt.Errorf("rank %d is not expected", claim.Rank)
		}
		if err := l.send(greeting{Proof: prove(n.card, claim.Nonce, n.rank, claim.Rank)}, n.lifeFile); err != nil {
			return nil, err
		}
		l.rank = claim.Rank
		return l.receive(&greeting{})
	})
}

// shakeHands runs one side of the handshake, which returns the peer's life, and keeps the link.
func (n *Node) shakeHands(conn *net.UnixConn, side func(*link) (*os.File, error)) error {
	l := newLink(conn)
	_ = conn.SetReadDeadline(time.Now().Add(handshakeTimeout))
	shaken := make(chan struct{})
	go func() {
		select {
		case <-n.closing:
			_ = conn.Close()
		case <-shaken:
		}
	}()
	life, err := side(l)
	close(shaken)
	_ = conn.SetReadDeadline(time.Time{})
	if err == nil {
		l.life, err = memfd.Map(life, memfd.LifeBytes)
	}
	_ = life.Close()
	if err == nil {
		err = n.keep(l)
	}
	if err != nil {
		_ = conn.Close()
		l.discard()
	}
	return err
}

func (n *Node) keep(l *link) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.holders == 0 || n.links[l.rank] != nil {
		return fmt.Errorf("a link to rank %d is no longer wanted", l.rank)
	}
	n.links[l.rank] = l
	n.workers.Go(func() { n.serve(l) })
	n.announce()
	n.log.Debug("linked", zap.Int("peer", l.rank))
	return nil
}
