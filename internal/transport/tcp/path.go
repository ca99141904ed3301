// Package tcp is the transport.Path over one TCP connection.
//
// A rank that waits reads the socket itself, and data goes from the sender's window to the socket
// and from there to its mirror with no copy between. So the socket is kept from Go's poller, which
// would wake a thread for every packet, except while the path is watched or has a backlog.
package tcp

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/mooncake-go/mooncake/internal/forks"
	"github.com/mooncake-go/mooncake/internal/transport"
)

// Path is a transport.Path.
type Path struct {
	broke func(error)
	// events is an epoll set of the socket alone, which Go's poller watches in its place.
	events   *os.File
	eventsFD int
	served   chan struct{}

	mu sync.Mutex
	// socket is -1 after Close.
	socket   int
	failure  error
	watchers int
	armed    uint32
	in       inbox
	out      outbox
}

// New takes over a connection to a peer that has proved itself. If the path ever breaks or the peer
// closes it, broke gets the reason, once and on a goroutine of its own.
func New(conn *net.TCPConn, broke func(error)) (_ *Path, err error) {
	defer func() { _ = conn.Close() }()
	p := &Path{broke: broke, served: make(chan struct{}), socket: -1, in: inbox{mirrors: map[uint64]mirror{}}}
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	closed := raw.Control(func(fd uintptr) { p.socket, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err = errors.Join(closed, err); err == nil {
		err = p.openEvents()
	}
	if err != nil {
		_ = unix.Close(p.socket)
		return nil, fmt.Errorf("mooncake: setting up a TCP path: %w", err)
	}
	forks.ShunDescriptor(p.socket)
	go p.serve()
	return p, nil
}

func (p *Path) openEvents() (err error) {
	if p.eventsFD, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return err
	}
	err = errors.Join(unix.SetNonblock(p.eventsFD, true),
		unix.EpollCtl(p.eventsFD, unix.EPOLL_CTL_ADD, p.socket, &unix.EpollEvent{Events: unix.EPOLLONESHOT}))
	if p.events = os.NewFile(uintptr(p.eventsFD), "epoll"); err != nil {
		_ = p.events.Close()
	}
	return err
}

func (p *Path) serve() {
	defer close(p.served)
	raw, _ := p.events.SyscallConn()
	var event [1]unix.EpollEvent
	_ = raw.Read(func(fd uintptr) bool {
		for {
			count, err := unix.EpollWait(int(fd), event[:], 0)
			if count <= 0 && !errors.Is(err, unix.EINTR) {
				return false
			}
			p.mu.Lock()
			p.armed = 0
			p.progress()
			p.mu.Unlock()
		}
	})
}

// arm asks for one event, if anything is left to the background.
func (p *Path) arm() {
	wanted := p.armed
	if p.watchers > 0 {
		wanted |= unix.EPOLLIN
	}
	if len(p.out.waiting()) > 0 {
		// Both sides may have a backlog, so each reads too.
		wanted |= unix.EPOLLIN | unix.EPOLLOUT
	}
	if wanted != p.armed && p.failure == nil {
		p.armed = wanted
		p.check(unix.EpollCtl(p.eventsFD, unix.EPOLL_CTL_MOD, p.socket, &unix.EpollEvent{Events: wanted | unix.EPOLLONESHOT}))
	}
}

func (p *Path) check(err error) {
	if err != nil && p.failure == nil {
		p.failure, p.out = err, outbox{}
		go p.broke(err)
	}
}

func (p *Path) progress() bool {
	wrote, read := p.write(), p.read()
	p.arm()
	return wrote || read
}

func (p *Path) write() (moved bool) {
	for len(p.out.waiting()) > 0 {
		count, errno := transfer(unix.SYS_SENDMSG, p.socket, p.out.waiting())
		if errno == unix.EAGAIN {
			break
		}
		if errno != 0 {
			// What the peer sent before it went can still be read, and the reading then finds the end.
			p.out = outbox{}
			_ = unix.Shutdown(p.socket, unix.SHUT_WR)
			break
		}
		p.out.consume(count)
		moved = true
	}
	return moved
}

func (p *Path) read() (moved bool) {
	// A peer that never stops must not keep the lock for ever.
	const mostReads = 64
	for range mostReads {
		if p.failure != nil {
			break
		}
		direct, buffered := p.in.targets()
		count, errno := transfer(unix.SYS_RECVMSG, p.socket, [][]byte{direct, buffered})
		switch {
		case errno == unix.EAGAIN:
			return moved
		case errno != 0:
			p.check(errno)
		case count == 0:
			p.check(io.EOF)
		default:
			if p.check(p.in.received(count, len(direct))); count < len(direct)+len(buffered) {
				return true
			}
			moved = true
		}
	}
	return moved
}

// Expose is for transport.Path.
func (p *Path) Expose(memory []byte, signalled func()) uint64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.in.lastMirror++
	p.in.mirrors[p.in.lastMirror] = mirror{memory, signalled}
	return p.in.lastMirror
}

// Withdraw is for transport.Path.
func (p *Path) Withdraw(mirror uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.in.mirrors, mirror)
}

// Put is for transport.Path.
func (p *Path) Put(mirror uint64, offset int, data []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(data) > 0 && p.failure == nil {
		p.out.add(head{put, mirror, uint64(offset), uint64(len(data))}, data)
	}
}

// Signal is for transport.Path.
func (p *Path) Signal(mirror uint64, offset int, value uint64) {
	p.send(head{signal, mirror, uint64(offset), value}, nil)
}

// Tell sends at most MaxNoteBytes to the peer's Hear, in order with puts and signals.
func (p *Path) Tell(body []byte) { p.send(head{kind: note, value: uint64(len(body))}, body) }

// Hear sets what gets the peer's notes. It runs under the path's lock, and must not keep the bytes.
func (p *Path) Hear(hear func(note []byte)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.in.hear = hear
}

// Break ends the path as a bad frame does, for a peer that has sent a bad note.
func (p *Path) Break(reason error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.check(reason)
}

// Err is nil until the path is broken or closed.
func (p *Path) Err() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.failure
}

func (p *Path) send(h head, data []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.failure == nil {
		p.out.add(h, data)
		p.write()
		p.arm()
	}
}

// Detach is for transport.Path.
func (p *Path) Detach(memory []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.out.detach(memory)
}

// Poll is for transport.Path.
func (p *Path) Poll() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.progress()
}

// Watch is for transport.Path.
func (p *Path) Watch() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.watchers++
	p.arm()
}

// Unwatch is for transport.Path.
func (p *Path) Unwatch() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.watchers--
}

// Flush is for transport.Path.
func (p *Path) Flush(limit time.Duration) { transport.Await(limit, p.flushed) }

func (p *Path) flushed() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.progress(); p.failure != nil {
		return true
	}
	unacknowledged, _ := unix.IoctlGetInt(p.socket, unix.SIOCOUTQ)
	return unacknowledged == 0 && len(p.out.waiting()) == 0
}

// Close is for transport.Path.
func (p *Path) Close() {
	p.mu.Lock()
	_ = unix.Close(p.socket)
	p.socket, p.failure, p.out = -1, net.ErrClosed, outbox{}
	p.mu.Unlock()
	_ = p.events.Close()
	<-p.served
}
