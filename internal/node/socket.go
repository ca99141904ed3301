package node

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

const (
	network = "unixpacket"
	// A message is JSON, in packets that each begin with a byte which says whether more follow.
	packetBytes             = 16 << 10
	lastPacket, morePackets = 0, 1
)

// socket carries messages, each with a file or none.
type socket struct {
	conn   *net.UnixConn
	buffer []byte
}

type packet struct {
	bytes []byte
	file  *os.File
}

func newSocket(conn *net.UnixConn) socket { return socket{conn, make([]byte, packetBytes)} }

func packetsOf(body any, file *os.File) (packets []packet) {
	encoded, err := json.Marshal(body)
	if err != nil {
		panic(err)
	}
	for piece := range slices.Chunk(encoded, packetBytes-1) {
		packets = append(packets, packet{bytes: append([]byte{morePackets}, piece...)})
	}
	last := &packets[len(packets)-1]
	last.bytes[0], last.file = lastPacket, file
	return packets
}

// write sends a packet. Unless it may block, it returns EAGAIN if the peer has not read enough.
func (s socket) write(p packet, blocks bool) (err error) {
	var rights []byte
	if p.file != nil {
		rights = unix.UnixRights(int(p.file.Fd()))
	}
	raw, err := s.conn.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Write(func(fd uintptr) bool {
		err = unix.Sendmsg(int(fd), p.bytes, rights, nil, unix.MSG_NOSIGNAL)
		return !blocks || !errors.Is(err, unix.EAGAIN)
	})
	return errors.Join(closed, err)
}

func (s socket) send(body any, file *os.File) error {
	for _, p := range packetsOf(body, file) {
		if err := s.write(p, true); err != nil {
			return err
		}
	}
	return nil
}

// receive reads a message of at most so many packets, and returns the file that came with it, if any.
func (s socket) receive(body any, maxPackets int) (*os.File, error) {
	var whole bytes.Buffer
	for range maxPackets {
		p, err := s.read()
		if err != nil {
			return nil, err
		}
		if whole.Write(p.bytes[1:]); p.bytes[0] == lastPacket {
			return p.file, json.Unmarshal(whole.Bytes(), body)
		}
		_ = p.file.Close()
	}
	return nil, errors.New("a message is too long")
}

func (s socket) read() (p packet, err error) {
	control := make([]byte, unix.CmsgLen(4))
	size, controlSize, flags, _, err := s.conn.ReadMsgUnix(s.buffer, control)
	if errors.Is(err, unix.ECONNRESET) {
		// Linux reports this once, ahead of the messages that the peer sent before it ended.
		return s.read()
	}
	if err != nil {
		return p, err
	}
	if controls, _ := unix.ParseSocketControlMessage(control[:controlSize]); len(controls) == 1 {
		if fds, _ := unix.ParseUnixRights(&controls[0]); len(fds) == 1 {
			p.file = os.NewFile(uintptr(fds[0]), "peer")
		}
	}
	switch {
	case size == 0:
		err = io.EOF
	case flags&unix.MSG_CTRUNC != 0:
		err = errors.New("a descriptor was dropped: too many open files")
	default:
		p.bytes = s.buffer[:size]
		return p, nil
	}
	_ = p.file.Close()
	return packet{}, err
}
