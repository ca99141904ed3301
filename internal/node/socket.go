package node

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/mooncake-go/mooncake/internal/forks"
)

const (
	localNetwork = "unixpacket"
	// A message is JSON, in packets that each begin with a byte which says whether more follow.
	// Over TCP, two bytes of length come first.
	packetBytes             = 16 << 10
	lastPacket, morePackets = 0, 1
	// maxPackets is far more than the state of the largest team takes.
	maxPackets = 4096
)

// stream is a Unix or a TCP connection.
type stream interface {
	net.Conn
	syscall.Conn
	CloseRead() error
}

// socket carries messages, on one host each with a file or none.
type socket struct {
	conn   stream
	buffer []byte
}

type packet struct {
	bytes []byte
	file  *os.File
}

func newSocket(conn stream) socket {
	forks.Shun(conn)
	return socket{conn, make([]byte, packetBytes)}
}

func (s socket) isLocal() bool {
	_, isUnix := s.conn.(*net.UnixConn)
	return isUnix
}

func (s socket) packetsOf(body any, file *os.File) (packets []packet) {
	encoded, err := json.Marshal(body)
	if err != nil {
		panic(err)
	}
	for len(encoded) > 0 {
		var p packet
		size, sequel := min(len(encoded), packetBytes-1), byte(morePackets)
		if size == len(encoded) {
			sequel, p.file = lastPacket, file
		}
		if !s.isLocal() {
			p.bytes = binary.LittleEndian.AppendUint16(nil, uint16(1+size))
		}
		p.bytes, encoded = append(append(p.bytes, sequel), encoded[:size]...), encoded[size:]
		packets = append(packets, p)
	}
	return packets
}

// write sends a packet. Unless it may block, it returns EAGAIN if the peer has not read
// enough, and leaves in the packet what remains.
func (s socket) write(p *packet, blocks bool) (err error) {
	var rights []byte
	if p.file != nil {
		rights = unix.UnixRights(int(p.file.Fd()))
	}
	raw, err := s.conn.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Write(func(fd uintptr) bool {
		for err = nil; err == nil && len(p.bytes) > 0; {
			var sent int
			if sent, err = unix.SendmsgN(int(fd), p.bytes, rights, nil, unix.MSG_NOSIGNAL); err == nil {
				p.bytes = p.bytes[sent:]
			}
		}
		return !blocks || !errors.Is(err, unix.EAGAIN)
	})
	return errors.Join(closed, err)
}

func (s socket) send(body any, file *os.File) error {
	for _, p := range s.packetsOf(body, file) {
		if err := s.write(&p, true); err != nil {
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

// hear reads a message of a peer that has yet to prove itself.
func (s socket) hear(body any) error {
	file, err := s.receive(body, 1)
	_ = file.Close()
	return err
}

func (s socket) read() (packet, error) {
	if conn, isUnix := s.conn.(*net.UnixConn); isUnix {
		return s.readLocal(conn)
	}
	// It reads no further than the packet, since the connection may go on as a path.
	if _, err := io.ReadFull(s.conn, s.buffer[:2]); err != nil {
		return packet{}, err
	}
	size := int(binary.LittleEndian.Uint16(s.buffer))
	if size == 0 || size > packetBytes {
		return packet{}, fmt.Errorf("a packet has %d bytes", size)
	}
	_, err := io.ReadFull(s.conn, s.buffer[:size])
	return packet{bytes: s.buffer[:size]}, err
}

func (s socket) readLocal(conn *net.UnixConn) (p packet, err error) {
	control := make([]byte, unix.CmsgLen(4))
	size, controlSize, flags, _, err := conn.ReadMsgUnix(s.buffer, control)
	if errors.Is(err, unix.ECONNRESET) {
		// Linux reports this once, ahead of the messages that the peer sent before it ended.
		return s.readLocal(conn)
	}
	if err != nil {
		return p, err
	}
	if controls, _ := unix.ParseSocketControlMessage(control[:controlSize]); len(controls) == 1 {
		if fds, _ := unix.ParseUnixRights(&controls[0]); len(fds) == 1 {
			forks.ShunDescriptor(fds[0])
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
