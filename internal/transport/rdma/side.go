package rdma

import (
	"errors"
	"sync"
)

// mostUnread is far more notes than a peer with bounded work in flight can have sent.
const mostUnread = 1 << 16

// mailbox takes notes from under the TCP path's lock, which must not wait for this path's.
type mailbox struct {
	mu      sync.Mutex
	unread  []note
	failure error
}

func (m *mailbox) add(body []byte) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch n, err := parseNote(body); {
	case m.failure != nil:
	case err != nil:
		m.failure = err
	case len(m.unread) == mostUnread:
		m.failure = errors.New("the peer sent too many notes")
	default:
		m.unread = append(m.unread, n)
	}
}

func (m *mailbox) take() (notes []note, failure error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	notes, m.unread = m.unread, nil
	return notes, m.failure
}

func (p *Path) tell(n note) { p.side.Tell(n.appendTo(p.encoded[:0])) }

func (p *Path) readNotes() (moved bool) {
	notes, failure := p.mail.take()
	for i := 0; i < len(notes) && !p.ended; i++ {
		p.check(p.obey(notes[i]))
	}
	p.check(failure)
	return len(notes) > 0
}

func (p *Path) obey(n note) error {
	switch n.kind {
	case hello:
		return p.meet(n)
	case decline:
		p.decide(errDeclined)
	case gone:
		delete(p.out.targets, n.mirror)
	}
	if !p.epoch.met {
		// The note is of the epoch before.
		return nil
	}
	switch n.kind {
	case ready:
		p.epoch.peerReady = true
	case verdict:
		p.epoch.peerProved, p.epoch.heard = n.lanes, true
	case want:
		return p.register(n)
	case grant:
		p.out.granted(n)
	case signal:
		return p.in.arrive(tcpLane, n)
	case mark:
		p.tell(note{kind: marked, count: n.count})
	case marked:
		p.out.finished[tcpLane] = n.count
	}
	return nil
}
