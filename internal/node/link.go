package node

import (
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/mooncake-go/mooncake/internal/memfd"
)

const (
	// maxMessageBytes fits a notice that lists MaxRanks ranks, or a hello with the longest name.
	maxMessageBytes = 16 << 10
	// sendTimeout is reached only by a frozen peer whose socket is full.
	sendTimeout = 10 * time.Second
)

// link is the socket to one peer process. It carries set-up messages and files, never data.
type link struct {
	rank   int
	conn   *net.UnixConn
	life   memfd.Segment
	buffer []byte

	// Guarded by the node's mu.
	ended  bool
	hellos map[string][]hello
}

// message is what a link carries. Team is the receiver's number for the team, if the sender knows
// it. A notice comes with the sender's hello, for a team that one side had not finished making.
type message struct {
	Team   uint64  `json:",omitempty"`
	Hello  *hello  `json:",omitempty"`
	Offer  *Offer  `json:",omitempty"`
	Notice *notice `json:",omitempty"`
}

func newLink(conn *net.UnixConn) *link {
	return &link{conn: conn, buffer: make([]byte, maxMessageBytes), hellos: map[string][]hello{}}
}

func (l *link) discard() { l.life.Unmap() }

func (l *link) send(body any, file *os.File) error {
	encoded, err := json.Marshal(body)
	if err != nil {
		return err
	}
	var rights []byte
	if file != nil {
		rights = unix.UnixRights(int(file.Fd()))
	}
	_ = l.conn.SetWriteDeadline(time.Now().Add(sendTimeout))
	_, _, err = l.conn.WriteMsgUnix(encoded, rights, nil)
	return err
}

// receive reads one message into body, and returns the file that came with it, if any.
func (l *link) receive(body any) (*os.File, error) {
	control := make([]byte, unix.CmsgLen(4))
	size, controlSize, flags, _, err := l.conn.ReadMsgUnix(l.buffer, control)
	if err != nil {
		return nil, err
	}
	var file *os.File
	if controls, _ := unix.ParseSocketControlMessage(control[:controlSize]); len(controls) == 1 {
		if fds, _ := unix.ParseUnixRights(&controls[0]); len(fds) == 1 {
			file = os.NewFile(uintptr(fds[0]), "peer")
		}
	}
	switch {
	case size == 0:
		err = io.EOF
	case flags&unix.MSG_CTRUNC != 0:
		err = errors.New("a descriptor was dropped: too many open files")
	default:
		err = json.Unmarshal(l.buffer[:size], body)
	}
	if err != nil {
		_ = file.Close()
		return nil, err
	}
	return file, nil
}

func (l *link) receiveOnly(body any) error {
	file, err := l.receive(body)
	_ = file.Close()
	return err
}

// serve delivers a link's messages until it ends, and then tells every team.
func (n *Node) serve(l *link) {
	for {
		var m message
		file, err := l.receive(&m)
		if errors.Is(err, unix.ECONNRESET) {
			// Linux reports this once, ahead of the messages that the peer sent before it ended.
			continue
		}
		if err != nil {
			if !errors.Is(err, io.EOF) && !errors.Is(err, net.ErrClosed) {
				n.log.Warn("dropping a link", zap.Int("peer", l.rank), zap.Error(err))
			}
			break
		}
		n.deliver(l, m, file)
	}
	_ = l.conn.Close()
	n.log.Debug("link ended", zap.Int("peer", l.rank))
	n.mu.Lock()
	defer n.mu.Unlock()
	l.ended = true
	for _, t := range n.teams {
		t.markAbsent(l.rank, processEnded)
	}
	n.announce()
}

func (n *Node) deliver(l *link, m message, file *os.File) {
	n.mu.Lock()
	defer n.mu.Unlock()
	defer n.announce()
	t := n.teams[m.Team]
	switch {
	case t != nil && m.Notice != nil:
		t.markAbsent(l.rank, *m.Notice)
	case m.Hello != nil && m.Notice != nil:
		n.retract(l, *m.Hello, *m.Notice)
	case m.Hello != nil:
		l.hellos[m.Hello.Name] = append(l.hellos[m.Hello.Name], *m.Hello)
	case t != nil && m.Offer != nil:
		m.Offer.File = file
		key := offerKey{l.rank, m.Offer.Topic}
		t.offers[key] = append(t.offers[key], *m.Offer)
		return
	}
	_ = file.Close()
}
