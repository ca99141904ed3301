package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"time"
)

// cancelTimeout bounds how long a canceled call stays to keep its connection usable.
const cancelTimeout = 250 * time.Millisecond

// A link is a client's connection, used by one call at a time. A failure sticks in its decoder.
type link struct {
	conn    net.Conn
	in      *decoder
	out     encoder
	waiting bool // the server owes the reply to a wait
}

func dialLink(ctx context.Context, address string) (*link, error) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		// The dialer can see the deadline before ctx does, and then reports an error of its own.
		if deadline, _ := ctx.Deadline(); !time.Now().Before(deadline) {
			return nil, fmt.Errorf("connect: %w", context.DeadlineExceeded)
		}
		return nil, err
	}
	l := &link{conn: conn, in: newDecoder(conn), out: newEncoder(conn)}
	if err := l.run(ctx, func() { l.sendConfirmed(opening) }); err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("handshake: %w", err)
	}
	return l, nil
}

func (l *link) broken() bool { return l.in.err != nil }

// run performs an exchange, and interrupts it when ctx ends.
func (l *link) run(ctx context.Context, exchange func()) error {
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = l.conn.SetDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	exchange()
	err := l.in.err
	if !stop() {
		<-interrupted
		if errors.Is(err, os.ErrDeadlineExceeded) {
			err = ctx.Err()
			if l.waiting {
				l.cancelWait()
			}
		}
		l.in.fail(l.conn.SetDeadline(time.Time{}))
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("the server stopped or refused the request: %w", io.ErrUnexpectedEOF)
	}
	return err
}

func (l *link) send(requests ...request) {
	if l.broken() {
		return
	}
	for _, r := range requests {
		r.write(l.out)
	}
	l.in.fail(l.out.flush())
	l.in.startMessage()
}

// sendConfirmed follows a request that has no reply with a ping. Otherwise a later call on another
// link could overtake it.
func (l *link) sendConfirmed(r request) {
	nonce := rand.Uint32()
	l.send(r, request{query: queryPing, number: int64(nonce)})
	if l.in.uint32() != nonce {
		l.in.fail(errProtocol)
	}
}

// wait sends a wait or a barrier, and returns when the server releases it.
func (l *link) wait(r request) {
	if l.send(r); l.broken() {
		return
	}
	l.waiting = true
	if l.in.byte() != replyStopWaiting {
		l.in.fail(errProtocol)
	}
	l.waiting = l.broken()
}

// cancelWait repairs a link whose wait was interrupted. That reply is one byte, so none of it has
// been read.
func (l *link) cancelWait() {
	l.waiting = false
	l.in.err = l.conn.SetDeadline(time.Now().Add(cancelTimeout))
	l.send(request{query: queryCancelWait})
	reply := l.in.byte()
	if reply == replyStopWaiting { // it crossed the cancellation
		reply = l.in.byte()
	}
	if reply != replyWaitCanceled {
		l.in.fail(errProtocol)
	}
}
