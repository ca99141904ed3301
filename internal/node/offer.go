package node

import (
	"context"
	"errors"
	"net"
	"os"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"
)

// Offer is a file, such as a window's memory, that a rank gives to its peers.
type Offer struct {
	Topic string
	// Note is a few words for the taker.
	Note string
	File *os.File `json:"-"`
}

type offerKey struct {
	jobRank int
	topic   string
}

// Offer gives a file to every peer, without waiting for them. The caller keeps its own.
func (t *Team) Offer(offer Offer) {
	for _, other := range t.view.Others {
		to := t.peers[other]
		t.node.post(to.link, message{Team: to.team, Offer: &offer}, offer.File)
	}
}

// Take waits for a rank's next offer on a topic. The caller closes its file.
func (t *Team) Take(ctx context.Context, rank int, topic string) (offer Offer, err error) {
	ctx, cancel := t.bounded(ctx)
	defer cancel()
	err = t.node.await(ctx, func() (found bool, err error) {
		offer, found = shift(t.offers, offerKey{t.jobRanks[rank], topic})
		if err = t.Err(); err == nil {
			err = t.Absent(rank)
		}
		return found, err
	})
	if err != nil {
		return offer, t.blame(ctx, rank, err)
	}
	return offer, nil
}

// post sends a message, or ends the link, so that neither side waits for what cannot come.
// A peer that has gone is left to the reader, which first delivers what that peer sent.
func (n *Node) post(l *link, m message, file *os.File) {
	if err := l.send(m, file); err != nil && !errors.Is(err, unix.EPIPE) && !errors.Is(err, unix.ECONNRESET) &&
		!errors.Is(err, net.ErrClosed) {
		n.log.Warn("dropping a link", zap.Int("peer", l.rank), zap.Error(err))
		_ = l.conn.Close()
	}
}
