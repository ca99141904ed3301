package rendezvous

import (
	"encoding/binary"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
)

// A session serves one validated connection, one request at a time.
type session struct {
	table *table
	in    *decoder
	out   encoder // belongs to the announcer from startWait until endWait

	founding  atomic.Bool // the client has counted itself among a job's first ranks
	answering atomic.Bool
	waiting   atomic.Pointer[waiter] // set from a wait until the request after it

	stopAnnouncer chan struct{}
	announcer     sync.WaitGroup
}

func newSession(table *table, stream io.ReadWriter) *session {
	return &session{table: table, in: newDecoder(stream), out: newEncoder(stream)}
}

// readValidation reads exactly the opening request, so a stranger cannot make the server allocate.
func readValidation(stream io.Reader) bool {
	var first [5]byte
	if _, err := io.ReadFull(stream, first[:]); err != nil {
		return false
	}
	return query(first[0]) == queryValidate && binary.LittleEndian.Uint32(first[1:]) == validationMagic
}

// serve returns the reason that the connection cannot go on. The caller then closes the
// connection, which frees an announcer that is stuck writing, and calls endWait.
func (s *session) serve() error {
	for {
		r, err := readRequest(s.in)
		if err != nil {
			return err
		}
		s.answering.Store(true)
		s.endWait(r.query == queryQueuePop)
		if err := s.answer(r); err != nil {
			return err
		}
		s.answering.Store(false)
	}
}

func (s *session) isFounding() bool { return s.founding.Load() }

// owesReply reports whether the client is inside a call that can be finished. A get or a pop is a
// wait and then a second request, so a released wait counts until that request has come.
func (s *session) owesReply() bool {
	if w := s.waiting.Load(); w != nil && w.isReleased() && !w.isCounter {
		return true
	}
	return s.answering.Load()
}

func (s *session) answer(r request) error {
	switch r.query {
	case queryWait:
		s.startWait(s.table.awaitKeys(r.keys))
		return nil
	case queryBarrier:
		if _, err := s.table.add(r.keys[0], 1); err != nil {
			return err
		}
		s.startWait(s.table.awaitCount(r.keys[0], r.number))
		return nil
	case queryValidate:
		return fmt.Errorf("%w: validated twice", errProtocol)
	case queryPing:
		s.out.uint32(uint32(r.number))
	case queryCancelWait:
		s.out.byte(replyWaitCanceled)
	case querySet, queryMultiSet:
		s.table.set(r.keys, r.values)
	case queryGet, queryMultiGet:
		for _, value := range s.table.get(r.keys) {
			s.out.bytes(value)
		}
	case queryCompareSet:
		s.out.bytes(s.table.compareSet(r.keys[0], r.values[0], r.values[1]))
	case queryAppend:
		return s.table.append(r.keys[0], r.values[0])
	case queryAdd:
		if r.keys[0] == joinCountKey {
			s.founding.Store(true)
		}
		sum, err := s.table.add(r.keys[0], r.number)
		if err != nil {
			return err
		}
		s.out.int64(sum)
	case queryCheck:
		if s.table.check(r.keys) {
			s.out.byte(replyReady)
		} else {
			s.out.byte(replyNotReady)
		}
	case queryDelete:
		s.out.length(s.table.delete(r.keys[0]))
	case queryNumKeys:
		s.out.length(s.table.numKeys())
	case queryListKeys:
		s.out.keys(s.table.listKeys())
	case queryQueuePush:
		s.table.queuePush(r.keys[0], r.values[0])
	case queryQueuePop:
		value, lengthBefore := s.table.queuePop(r.keys[0])
		s.out.length(lengthBefore)
		if lengthBefore > 0 {
			s.out.bytes(value)
		}
	case queryQueueLen:
		s.out.length(s.table.queueLen(r.keys[0]))
	}
	return s.out.flush()
}

// startWait leaves the reply to an announcer goroutine, because the session must go on reading to
// see a cancellation or a hang-up.
func (s *session) startWait(w *waiter) {
	s.waiting.Store(w)
	s.stopAnnouncer = make(chan struct{})
	s.announcer.Go(func() {
		select {
		case <-w.released:
		case <-s.stopAnnouncer:
		}
		if w.isReleased() {
			s.out.byte(replyStopWaiting)
			_ = s.out.flush() // a broken connection also fails the session's read
		}
	})
}

func (s *session) endWait(willPop bool) {
	if w := s.waiting.Swap(nil); w != nil {
		s.table.withdraw(w, willPop)
		close(s.stopAnnouncer)
		s.announcer.Wait()
	}
}
